"""Writes what the saved models' benchmark needs: texts and images to calibrate on (fit), others to measure on (test),
and two depthwise networks. It needs scikit-image and scikit-learn, for their photographs."""

import pydoc_data.topics
import random
from pathlib import Path

import skimage
import sklearn.datasets
import torch
import transformers
from PIL import Image

SIDE = 256


def write_texts(folder):
    """Write the prose paragraphs of Python's manual, half into each set."""
    topics = pydoc_data.topics.topics
    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = [p for p in paragraphs if len(p) > 200 and sum(c.isalpha() or c == " " for c in p) > 0.9 * len(p)]
    (folder / "fit.txt").write_text("\n".join(prose[: len(prose) // 2]))
    (folder / "test.txt").write_text("\n".join(prose[len(prose) // 2 :]))


def write_images(folder):
    """Write random crops of photographs. No photograph is in both sets."""
    sources = Path(skimage.__file__).with_name("data"), Path(sklearn.datasets.__file__).with_name("images")
    pictures = [Image.open(path) for source in sources for path in sorted(source.glob("*.[pj][np]g"))]
    pictures = sorted((p for p in pictures if min(p.size) >= SIDE), key=lambda picture: "RGB" not in picture.mode)
    rng, others = random.Random(0), [picture for index, picture in enumerate(pictures) if index % 3]
    for name, originals, count in (("fit", others, 64), ("test", pictures[::3], 16)):
        (folder / name).mkdir(exist_ok=True)
        for number in range(count):
            picture = originals[number % len(originals)].convert("RGB")
            side = int(min(picture.size) * rng.uniform(0.5, 1))
            x, y = rng.randint(0, picture.width - side), rng.randint(0, picture.height - side)
            picture.crop((x, y, x + side, y + side)).resize((SIDE, SIDE)).save(folder / name / f"{number}.png")


def write_networks(folder):
    """Write the two networks with random weights.

    Batch norms get the images' statistics. Those that end a residual branch start small, as do ConvNeXt's layer
    scales: a random network would otherwise amplify every rounding.
    """
    torch.manual_seed(0)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
    pixels = processor(list(map(Image.open, sorted((folder / "fit").iterdir()))), return_tensors="pt")["pixel_values"]
    mobile = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    mobile = transformers.MobileNetV2ForImageClassification(mobile)
    for module in mobile.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.bias.data.fill_(1)
    for block in mobile.mobilenet_v2.layer:
        block.reduce_1x1.normalization.weight.data.fill_(0.2 if block.use_residual else 1)
    with torch.no_grad():
        mobile.train()(pixels)
    convnext = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    for name, model in (
        ("mobilenet-v2", mobile),
        ("convnext-tiny", transformers.ConvNextForImageClassification(convnext)),
    ):
        model.save_pretrained(folder / "random" / name)
        processor.save_pretrained(folder / "random" / name)


def write_all(folder):
    for write in (write_texts, write_images, write_networks):
        write(folder)
