"""Writes what benchmark_saved needs into a folder: texts and images to calibrate on (fit), others to measure errors on
(test), and two depthwise networks with random weights. It needs scikit-image and scikit-learn, for their photographs.

    python scripts/benchmark_inputs.py FOLDER
"""

import pydoc_data.topics
import random
import sys
from pathlib import Path

import skimage
import sklearn.datasets
import torch
import transformers
from PIL import Image

SIDE = 256


def write_texts(folder):
    """The prose paragraphs of Python's manual."""
    topics = pydoc_data.topics.topics
    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = [p for p in paragraphs if len(p) > 200 and sum(c.isalpha() or c == " " for c in p) > 0.9 * len(p)]
    (folder / "fit.txt").write_text("\n".join(prose[: len(prose) // 2]))
    (folder / "test.txt").write_text("\n".join(prose[len(prose) // 2 :]))


def write_images(folder):
    """Random crops. No picture is in both sets."""
    sources = Path(skimage.__file__).with_name("data"), Path(sklearn.datasets.__file__).with_name("images")
    pictures = [Image.open(path) for source in sources for path in sorted(source.glob("*.[pj][np]g"))]
    pictures = sorted((each for each in pictures if min(each.size) >= SIDE), key=lambda each: "RGB" not in each.mode)
    rng, others = random.Random(0), [each for place, each in enumerate(pictures) if place % 3]
    for name, own, count in (("fit", others, 64), ("test", pictures[::3], 16)):
        (folder / name).mkdir(exist_ok=True)
        for number in range(count):
            picture = own[number % len(own)].convert("RGB")
            side = int(min(picture.size) * rng.uniform(0.5, 1))
            x, y = rng.randint(0, picture.width - side), rng.randint(0, picture.height - side)
            picture.crop((x, y, x + side, y + side)).resize((SIDE, SIDE)).save(folder / name / f"{number}.png")


def write_networks(folder):
    """Batch norms get the images' statistics. Those that end a residual branch start small, as do ConvNeXt's layer
    scales: a random network would otherwise amplify every rounding."""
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


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for write in (write_texts, write_images, write_networks):
        write(target)
