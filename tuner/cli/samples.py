"""This module makes real inputs for a Hugging Face model, from a text file or a folder of images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tilewright import transformers_compat
from tilewright.errors import InputError
from tilewright.models.sources import hugging_face

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import BaseImageProcessor, PreTrainedModel, PreTrainedTokenizerBase

MOST_SAMPLES = 128
_MOST_TEXT_BYTES = 64 << 20
_MOST_TOKENS = 512
_CHARACTERS_PER_TOKEN = 64  # far more than in any real text, so a huge line can be cut before it is tokenised
# Served batches are padded, and padding tokens have activations of their own. If those fell outside the calibrated
# ranges, int8 kernels would slow down. So every eighth sample gets a few padding tokens.
_PADDED_EVERY, _PADDING_TOKENS = 8, 4
_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_Item = TypeVar("_Item")


def read(path: Path) -> list[str] | list[Path]:
    """Return a text file's lines, or the paths of a folder's images. Raise an error if there are none."""
    try:
        samples = _image_paths(path) if path.is_dir() else _lines(path)
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not samples:
        raise InputError(f"{path} has no {'images' if path.is_dir() else 'text'}")
    return samples


def batches(
    path: Path,
    model: PreTrainedModel,
    preprocessor: PreTrainedTokenizerBase | BaseImageProcessor | None,
    like: Mapping[str, Tensor],
    exact: bool = False,
) -> list[dict[str, Tensor]]:
    """Make one batch of model inputs from each of at most `MOST_SAMPLES` samples at `path`.

    Args:
        like: An example call, which says which inputs a batch has. Images are resized to the size that they have in it.
        exact: Give texts the example's shape too, by joining and cutting them.
    """
    samples, input_name = read(path), getattr(model, "main_input_name", None)
    if input_name != ("pixel_values" if path.is_dir() else "input_ids"):
        contents = "a folder of images" if path.is_dir() else "a text file"
        raise InputError(f"{path} is {contents}, and the model takes {input_name}; give tensors to tilewright.quantize")
    if preprocessor is None:
        raise InputError(
            f"the model has no {'image processor' if path.is_dir() else 'tokenizer'} to prepare {path} with"
        )
    if path.is_dir():
        images = _evenly_spaced([Path(sample) for sample in samples])
        return [{"pixel_values": _pixel_values(image, preprocessor, like["pixel_values"])} for image in images]
    return _text_batches([str(sample) for sample in samples], model, preprocessor, like, exact)


def _image_paths(folder: Path) -> list[Path]:
    """Return the images at any depth of a folder, in order, but for hidden files and those in hidden folders."""
    images = []
    for file in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if not is_hidden and file.suffix.lower() in _IMAGE_SUFFIXES and file.is_file():
            images.append(file)
    return sorted(images)


def _lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file that are not blank, stripped."""
    with path.open("rb") as file:
        content = file.read(_MOST_TEXT_BYTES + 1)
    if len(content) > _MOST_TEXT_BYTES:
        raise InputError(f"{path} is over {_MOST_TEXT_BYTES >> 20} MiB; {MOST_SAMPLES} of its lines are enough")
    if b"\0" in content:
        raise InputError(f"{path} is not text in UTF-8; give a text file, or a folder of images")
    return [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]


def _text_batches(
    lines: Sequence[str],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    like: Mapping[str, Tensor],
    exact: bool,
) -> list[dict[str, Tensor]]:
    """Tokenise the lines into batches, as `batches` describes. A line holds one text, or a pair split by a tab."""
    # A language model reads no pairs, and its texts may be code, with tabs.
    texts = [(line,) if hugging_face.generates(model) else _split_pair(line) for line in lines]
    if getattr(model, "pools_single_texts", False):
        texts = [(text,) for pair in texts for text in pair]
    if exact:
        rows, length = like["input_ids"].shape
        texts = [_lengthened(texts, start, length) for start in _evenly_spaced(range(len(texts)))]
    else:
        rows, length = 1, min(_MOST_TOKENS, getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS)
        length = min(length, tokenizer.model_max_length)
    prompt = getattr(model, "default_prompt", "")
    can_pad = not exact and "attention_mask" in like and tokenizer.pad_token is not None
    text_batches = []
    for number, (first, *second) in enumerate(_evenly_spaced(texts), start=1):
        cut_texts = [text[: _CHARACTERS_PER_TOKEN * length] for text in (prompt + first, *second)]
        encoded = tokenizer(*cut_texts, return_tensors="pt", truncation=True, max_length=length)
        token_count = encoded["input_ids"].numel()
        if token_count == 0:
            continue
        if can_pad and number % _PADDED_EVERY == 0:
            padded_length = min(token_count + _PADDING_TOKENS, length)
            encoded = tokenizer.pad(encoded, padding="max_length", max_length=padded_length, return_tensors="pt")
        text_batches.append({name: encoded[name].expand(rows, -1).contiguous() for name in like if name in encoded})
    return text_batches


def _split_pair(line: str) -> tuple[str, ...]:
    """Return a line's one text, or the pair of texts on either side of its first tab."""
    return tuple(text.strip() for text in line.split("\t", maxsplit=1))


def _lengthened(texts: Sequence[tuple[str, ...]], start: int, count: int) -> tuple[str, ...]:
    """Lengthen the last text of one sample with those of the samples after it, to at least `count` tokens."""
    following = (texts[(start + offset) % len(texts)][-1] for offset in range(count))
    return (*texts[start][:-1], " ".join(following))


def _evenly_spaced(items: Sequence[_Item]) -> list[_Item]:
    """Return at most `MOST_SAMPLES` of the items, taken at equal distances."""
    count = min(len(items), MOST_SAMPLES)
    return [items[index * len(items) // count] for index in range(count)]


def _pixel_values(path: Path, processor: BaseImageProcessor, like: Tensor) -> Tensor:
    """Read and preprocess an image, and return it with the shape and dtype of `like`."""
    import torch

    try:
        with transformers_compat.optional("PIL.Image").open(path) as file:
            upright = transformers_compat.optional("PIL.ImageOps").exif_transpose(file)
            image = upright.convert("RGB" if like.shape[1] == 3 else "L")
    except InputError:
        raise
    except Exception as error:  # each format's reader fails in its own ways
        raise InputError(f"cannot read the image {path}: {error}") from None
    pixels: Tensor = processor(images=image, return_tensors="pt")["pixel_values"]
    if pixels.shape[2:] != like.shape[2:]:
        pixels = torch.nn.functional.interpolate(pixels, like.shape[2:], mode="bilinear", antialias=True)
    return pixels.to(like.dtype).expand_as(like).contiguous()
