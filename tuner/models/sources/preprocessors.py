"""This module loads a model's tokenizer, image processor or feature extractor, with the files that define it.

transformers rebuilds a tokenizer from its class's recipe, which can change the ids. So a model's own `tokenizer.json`
stays the definition, and transformers only supplies the settings around it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.json_files import read_settings
from tilewright.models.sources.repository import Repository
from tilewright.runtime.text.tokenizer import DEFINITION_FILE, SETTINGS_FILE, Tokenizer
from tilewright.transformers_compat import optional, summary

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, FeatureExtractionMixin, PreTrainedModel, PreTrainedTokenizerBase

Processor: TypeAlias = "PreTrainedTokenizerBase | BaseImageProcessor | FeatureExtractionMixin"

_TOKENIZER_PATTERNS = (DEFINITION_FILE, SETTINGS_FILE, "vocab.*", "merges.txt", "*.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# This class of transformers takes tokenizer.json as it is.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# With these settings, even that class would replace a part of the definition.
_OVERRIDING_SETTINGS = ("add_bos_token", "add_eos_token", "add_prefix_space", "fix_mistral_regex")
# These settings of BERT's tokenizers each repeat a field of the normalizer in tokenizer.json.
_NORMALIZER_FIELDS = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
_TEST_SENTENCE = "The quick brown fox is 12 years old."


@dataclass(frozen=True)
class Preprocessor:
    """A preprocessor turns a model's raw inputs into tensors.

    Attributes:
        processor: The tokenizer, image processor or feature extractor of transformers, or None if the model has none.
        files: The contents of the processor's files, by their names.
    """

    processor: Processor | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)


def load(repository: Repository, subfolder: str, model: PreTrainedModel) -> Preprocessor:
    """Load the preprocessor for a model's main input. It is an error if its files are there and do not load."""
    if model.main_input_name == "input_ids":
        return _load_tokenizer(repository, subfolder)
    folder = repository.folder / subfolder
    is_image = model.main_input_name == "pixel_values"
    if model.config.model_type == "timm_wrapper":  # its processor has no file of its own
        return Preprocessor(_auto_load("AutoImageProcessor", repository, subfolder))
    if not any((folder / name).exists() for name in _PROCESSOR_FILES):
        return Preprocessor()
    processor = _auto_load("AutoImageProcessor" if is_image else "AutoFeatureExtractor", repository, subfolder)
    return Preprocessor(processor, _saved_files(processor))


def from_tokenizer_files(files: Mapping[str, bytes]) -> Preprocessor:
    """Make the tokenizer that gives the same ids as a saved model with these files."""
    if not files:
        return Preprocessor()
    tokenizer = Tokenizer(files)
    kept_names = ("model_input_names", "model_max_length", "truncation_side", "padding_side")
    settings = {name: tokenizer.settings[name] for name in kept_names if name in tokenizer.settings}
    backend, pad_token = tokenizer.new_backend(), tokenizer.named_tokens.get("pad_token")
    # If the pad token were not an added token already, transformers would add it, and then split texts at it.
    if pad_token in {token.content for token in backend.get_added_tokens_decoder().values()}:
        settings["pad_token"] = pad_token
    plain_class = getattr(optional("transformers"), _PLAIN_CLASS)
    return Preprocessor(plain_class(tokenizer_object=backend, **settings), files)


def with_text_rules(files: Mapping[str, bytes], max_length: int, lower_case: bool) -> Preprocessor:
    """Write a sentence model's length limit and lower-casing into its tokenizer's files.

    This replaces the cutting and padding in `tokenizer.json`, which often keeps the length used in training.
    """
    tokenizer = Tokenizer(files)
    backend = tokenizer.new_backend()
    backend.enable_truncation(max_length, direction=tokenizer.settings.get("truncation_side", "right"))
    pad_token = tokenizer.named_tokens.get("pad_token")
    if pad_token is not None and (pad_id := backend.token_to_id(pad_token)) is not None:
        side = tokenizer.settings.get("padding_side", "right")
        backend.enable_padding(direction=side, pad_id=pad_id, pad_token=pad_token)
    if lower_case:
        normalizers = optional("tokenizers").normalizers
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    changed = {
        DEFINITION_FILE: backend.to_str().encode(),
        SETTINGS_FILE: _as_json(tokenizer.settings | {"model_max_length": max_length}),
    }
    return from_tokenizer_files({**files, **changed})


def image_size(processor: BaseImageProcessor, channels: int) -> tuple[int, ...] | None:
    """Return the height and width that a processor gives every image, or None if they depend on the image."""
    new_image = optional("PIL.Image").new
    mode = "L" if channels == 1 else "RGB"
    sizes = set()
    for width_and_height in ((640, 480), (300, 500)):
        try:
            pixels = processor(images=new_image(mode, width_and_height), return_tensors="pt")["pixel_values"]
        except Exception as error:  # its settings are only checked as it runs
            raise InputError(f"the model's image processor fails: {summary(error)}") from None
        sizes.add(tuple(pixels.shape[-2:]))
    return sizes.pop() if len(sizes) == 1 else None


def _load_tokenizer(repository: Repository, subfolder: str) -> Preprocessor:
    """Load a model's tokenizer. If it has a `tokenizer.json`, that file decides the ids."""
    folder = repository.folder / subfolder
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_PATTERNS):
        return Preprocessor()
    source_settings = read_settings(folder / SETTINGS_FILE)
    if source_settings.get("auto_map"):
        raise InputError(
            f"the tokenizer of {repository.name} has code of its own (auto_map in {SETTINGS_FILE}), which is never "
            "run; if its files define it wholly, remove auto_map from a copy"
        )
    limit = source_settings.get("model_max_length")
    if limit is not None and not (isinstance(limit, int | float) and limit >= 1):
        raise InputError(
            f"model_max_length in {SETTINGS_FILE} of {repository.name} must be a positive number, not {limit!r}"
        )
    rebuilt = _auto_load("AutoTokenizer", repository, subfolder)
    # Where the vocabulary is missing, transformers makes a tokenizer of the added tokens alone.
    if rebuilt.get_vocab().keys() <= {*rebuilt.all_special_tokens, *rebuilt.get_added_vocab()}:
        raise InputError(f"the tokenizer of {repository.name} is damaged: it has no vocabulary")
    files = _saved_files(rebuilt)
    if DEFINITION_FILE not in files:  # this tokenizer is written in Python, so only transformers can run it
        return Preprocessor(rebuilt, files)

    settings = {
        key: value for key, value in json.loads(files[SETTINGS_FILE]).items() if key not in _OVERRIDING_SETTINGS
    }
    settings["tokenizer_class"] = _PLAIN_CLASS
    for name in ("model_input_names", "padding_side", "truncation_side"):  # these may be its class's defaults
        settings[name] = getattr(rebuilt, name)
    files[SETTINGS_FILE] = _as_json(settings)
    try:
        if (folder / DEFINITION_FILE).exists():
            files[DEFINITION_FILE] = _source_definition(folder / DEFINITION_FILE, source_settings, rebuilt)
        elif Tokenizer(files).encode(_TEST_SENTENCE) != rebuilt(_TEST_SENTENCE)["input_ids"]:
            raise InputError(f"its conversion to {DEFINITION_FILE} gives other ids")
        return from_tokenizer_files(files)
    except InputError as error:
        raise InputError(f"cannot use the tokenizer of {repository.name}: {error}") from None


def _source_definition(path: Path, settings: Mapping[str, Any], rebuilt: PreTrainedTokenizerBase) -> bytes:
    """Return the source's `tokenizer.json`, with any added tokens that only its other files list."""
    content = path.read_bytes()
    backend = Tokenizer({DEFINITION_FILE: content}).new_backend()
    if isinstance(backend.normalizer, optional("tokenizers").normalizers.BertNormalizer):
        for setting, name in _NORMALIZER_FIELDS.items():
            defined = getattr(backend.normalizer, name)
            if settings.get(setting, defined) != defined:
                raise InputError(
                    f"{SETTINGS_FILE} has {setting}={settings[setting]}, and {DEFINITION_FILE} has {name}={defined}; "
                    "correct the wrong one"
                )
    listed_ids = {*map(int, settings.get("added_tokens_decoder", ()))}
    listed_ids.update(read_settings(path.with_name("added_tokens.json")).values())
    missing_tokens = {
        token_id: token
        for token_id, token in sorted(rebuilt.added_tokens_decoder.items())
        if token_id in listed_ids and backend.token_to_id(token.content) is None
    }
    for token_id, token in missing_tokens.items():
        backend.add_tokens([token])
        if backend.token_to_id(token.content) != token_id:
            raise InputError(f"its settings give {token.content!r} the id {token_id}, and {DEFINITION_FILE} cannot")
    return backend.to_str().encode() if missing_tokens else content


def _auto_load(class_name: str, repository: Repository, subfolder: str) -> Processor:
    """Load a tokenizer or a processor through one of transformers' Auto classes, without running the model's code."""
    try:
        auto_class = getattr(optional("transformers"), class_name)
        return auto_class.from_pretrained(repository.name, subfolder=subfolder, trust_remote_code=False)
    except Exception as error:  # each file's reader fails in its own ways
        kind = "tokenizer" if class_name == "AutoTokenizer" else "processor"
        raise InputError(f"cannot load the {kind} of {repository.name}: {summary(error)}") from None


def _saved_files(processor: Processor) -> dict[str, bytes]:
    """Return the contents of the files that the processor's `save_pretrained` writes, by their names."""
    with temporary.folder() as scratch:
        processor.save_pretrained(scratch)
        paths = sorted(path for path in scratch.rglob("*") if path.is_file())
        return {str(path.relative_to(scratch)): path.read_bytes() for path in paths}


def _as_json(settings: Mapping[str, object]) -> bytes:
    return json.dumps(settings, indent=2, sort_keys=True).encode()
