"""Real inputs for a Hugging Face model, from a text file or a folder of images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from tilewright import transformers_compat
from tilewright.errors import InputError
from tilewright.models.sources import hugging_face

MOST_SAMPLES = 128
_MOST_TEXT_BYTES = 64 << 20
_MOST_TOKENS = 512
_CHARACTERS_PER_TOKEN = 64  # far more than in any real text, so a huge line can be cut before it is tokenised
# Served batches are padded, and padding has activations of its own. Left out of the ranges, they would slow int8 down.
_PADDED_EVERY, _PADDING_TOKENS = 8, 4
_IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_Item = TypeVar("_Item")


def read(path: Path) -> list[Any]:
    """Return a file's lines, or the paths of a folder's images."""
    try:
        if path.is_dir():
            seen = (
                file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)
            )
            found: list[Any] = sorted(file for file in seen if file.suffix.lower() in _IMAGES and file.is_file())
        else:
            with path.open("rb") as file:
                content = file.read(_MOST_TEXT_BYTES + 1)
            if len(content) > _MOST_TEXT_BYTES:
                raise InputError(f"{path} is over {_MOST_TEXT_BYTES >> 20} MiB; {MOST_SAMPLES} of its lines are enough")
            if b"\0" in content:
                raise InputError(f"{path} is not text in UTF-8; give a text file, or a folder of images")
            found = [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise InputError(f"{path} has no {'images' if path.is_dir() else 'text'}")
    return found


def batches(
    path: Path, model: Any, preprocessor: Any, like: dict[str, Any], exact: bool = False
) -> list[dict[str, Any]]:
    """Make a batch of each sample, with the inputs that `like` has.

    Images get the size that they have in `like`. With `exact`, so do texts, which are then joined and cut.
    """
    samples, kind = read(path), getattr(model, "main_input_name", None)
    if kind != ("pixel_values" if path.is_dir() else "input_ids"):
        given = "a folder of images" if path.is_dir() else "a text file"
        raise InputError(f"{path} is {given}, and the model takes {kind}; give tensors to tilewright.quantize")
    if preprocessor is None:
        raise InputError(
            f"the model has no {'image processor' if path.is_dir() else 'tokenizer'} to prepare {path} with"
        )
    if path.is_dir():
        return [{kind: _pixels(each, preprocessor, like[kind])} for each in _spread(samples)]
    # A language model reads no pairs, and its texts may be code, with tabs.
    texts = [(line,) if hugging_face.generates(model) else _parts(line) for line in samples]
    if getattr(model, "pools_single_texts", False):
        texts = [(text,) for parts in texts for text in parts]
    if exact:
        rows, length = like["input_ids"].shape
        texts = [_joined(texts, start, length) for start in _spread(range(len(texts)))]
    else:
        rows, length = 1, min(_MOST_TOKENS, getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS)
        length = min(length, preprocessor.model_max_length)
    prompt, found = getattr(model, "default_prompt", ""), []
    pads = not exact and "attention_mask" in like and preprocessor.pad_token is not None
    for number, (first, *second) in enumerate(_spread(texts), start=1):
        parts = [text[: _CHARACTERS_PER_TOKEN * length] for text in (prompt + first, *second)]
        encoded = preprocessor(*parts, return_tensors="pt", truncation=True, max_length=length)
        if count := encoded["input_ids"].numel():
            if pads and number % _PADDED_EVERY == 0:
                padded_length = min(count + _PADDING_TOKENS, length)
                encoded = preprocessor.pad(encoded, padding="max_length", max_length=padded_length, return_tensors="pt")
            found.append({name: encoded[name].expand(rows, -1).contiguous() for name in like if name in encoded})
    return found


def _parts(line: str) -> tuple[str, ...]:
    """Return a line's one text, or the pair of texts on either side of its first tab."""
    return tuple(text.strip() for text in line.split("\t", maxsplit=1))


def _joined(texts: Sequence[tuple[str, ...]], start: int, count: int) -> tuple[str, ...]:
    """Lengthen the last text of one sample with those of the samples after it, to at least `count` tokens."""
    following = (texts[(start + offset) % len(texts)][-1] for offset in range(count))
    return (*texts[start][:-1], " ".join(following))


def _spread(items: Sequence[_Item]) -> list[_Item]:
    count = min(len(items), MOST_SAMPLES)
    return [items[place * len(items) // count] for place in range(count)]


def _pixels(path: Path, processor: Any, like: Any) -> Any:
    import torch

    try:
        with transformers_compat.optional("PIL.Image").open(path) as file:
            image = (
                transformers_compat.optional("PIL.ImageOps")
                .exif_transpose(file)
                .convert("RGB" if like.shape[1] == 3 else "L")
            )
    except InputError:
        raise
    except Exception as error:  # each format's reader fails in its own ways
        raise InputError(f"cannot read the image {path}: {error}") from None
    pixels = processor(images=image, return_tensors="pt")["pixel_values"]
    if pixels.shape[2:] != like.shape[2:]:
        pixels = torch.nn.functional.interpolate(pixels, like.shape[2:], mode="bilinear", antialias=True)
    return pixels.to(like.dtype).expand_as(like).contiguous()
