"""This module reads a sentence-transformers folder.

Each module and setting in the folder is used, known not to matter, or refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.json_files import read_json, read_settings
from tilewright.models.sources import preprocessors
from tilewright.models.sources.hugging_face import example_inputs
from tilewright.models.sources.preprocessors import Preprocessor
from tilewright.models.sources.repository import Repository
from tilewright.models.sources.sentence_modules import Dense, Normalize, PairScorer, Pooling, SentenceEncoder
from tilewright.runtime.text.sentences import Task
from tilewright.runtime.text.tokenizer import DEFINITION_FILE, TEMPLATE_FILE, Tokenizer
from tilewright.transformers_compat import optional, summary

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Module = torch.nn.Module

_MODEL_FILE = "config_sentence_transformers.json"
_MODEL_SETTINGS = ("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn")
# These say where a model came from, how to compare its vectors, and what to spare when casting it.
_IRRELEVANT_MODEL_SETTINGS = ("__version__", "similarity_fn_name", "keep_in_fp32_modules")
# This maps the flags of older releases to pooling modes, in the order in which the modes' results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# A module after the pooling must read and write the sentence's vector, and not the tokens' vectors.
_SENTENCE_VECTOR_SETTINGS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# transformers gives a tokenizer with no limit a length of 1e30.
_NO_LIMIT = 1 << 31
_EXAMPLE_LENGTH = 128


class TextTask(NamedTuple):
    """A text task is a model that is ready to be saved, with what its `encode` or `predict` needs.

    Attributes:
        module: The transformer, wrapped in its sentence modules if it has any.
        preprocessor: The tokenizer, or the processor of a model that takes no text.
        task: The settings of `encode` or `predict`, or None if the model has neither.
    """

    module: PreTrainedModel | Module
    preprocessor: Preprocessor
    task: Task | None

    def example_inputs(self) -> dict[str, torch.Tensor]:
        """Make random tokens for one text, with the inputs that the tokenizer gives."""
        tokenizer: PreTrainedTokenizerBase = self.preprocessor.processor
        length = min(_EXAMPLE_LENGTH, tokenizer.model_max_length)
        return example_inputs(self.module, length, tokenizer.model_input_names)


class _ModuleEntry(NamedTuple):
    """An entry describes one module in `modules.json`: the name of its class, and the subfolder of its files."""

    kind: str
    subfolder: str


@dataclass(frozen=True)
class SentenceFolder:
    """A sentence folder lists a model's modules as its `modules.json` does. Without that file, it has no `entries`."""

    repository: Repository
    entries: tuple[_ModuleEntry, ...]

    @classmethod
    def read(cls, repository: Repository) -> SentenceFolder:
        """Read and check the repository's `modules.json`."""
        path = repository.folder / "modules.json"
        listed = read_json(path)
        if listed is None:
            return cls(repository, ())
        try:
            entries = tuple(_ModuleEntry(_class_name(entry["type"]), _subfolder(entry["path"])) for entry in listed)
        except (AttributeError, KeyError, TypeError):
            entries = ()
        if not entries:
            raise InputError(f"{path} must list modules, each with a type and a path within the folder")
        if entries[0].kind not in ("Transformer", "MLMTransformer"):
            raise InputError(f"{repository.name} starts with the module {entries[0].kind}; only Transformer is read")
        return cls(repository, entries)

    @property
    def subfolder(self) -> str:
        """The subfolder that holds the transformer's files."""
        return self.entries[0].subfolder if self.entries else ""

    @property
    def embeds(self) -> bool:
        """True if the model turns texts into vectors, so that its transformer is used without a head."""
        kind = self._settings.get("model_type", "SentenceTransformer")
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            raise self._refusal(f"is a {kind}")
        return bool(self.entries) and kind == "SentenceTransformer"

    def complete(self, transformer: PreTrainedModel, preprocessor: Preprocessor) -> TextTask:
        """Add the folder's other modules to its transformer, and return the result with its task.

        A classifier of texts serves as a cross-encoder even if its folder lists no modules.
        """
        if not self.entries and not _scores_pairs(transformer, preprocessor):
            return TextTask(transformer, preprocessor, None)
        if DEFINITION_FILE not in preprocessor.files:
            raise self._refusal(f"has no tokenizer that can be written as {DEFINITION_FILE}")
        self._check_settings(_MODEL_FILE, self._settings, (*_MODEL_SETTINGS, *_IRRELEVANT_MODEL_SETTINGS), {})
        max_length, lower_case = self._text_rules(transformer, preprocessor)
        if self.entries:
            preprocessor = preprocessors.with_text_rules(preprocessor.files, max_length, lower_case)
        prompts, default_prompt = self._prompts()
        task = Task(
            method="encode" if self.embeds else "predict",
            output="sentence_embedding" if self.embeds else "logits",
            max_length=max_length,
            prompts=prompts,
            default_prompt=default_prompt,
            include_prompt=True,
            truncate_dim=self._optional_size(_MODEL_FILE, self._settings, "truncate_dim"),
        )
        if self.embeds:
            module = self._encoder(transformer, default_prompt)
            task["include_prompt"] = module.pooling.include_prompt
            return TextTask(module, preprocessor, task)
        if len(self.entries) > 1:
            raise self._refusal(f"is a cross-encoder with the module {self.entries[1].kind}")
        activation = self._score_activation(transformer.config)
        if isinstance(activation, torch.nn.Identity):
            return TextTask(transformer, preprocessor, task)
        task["output"] = "scores"
        return TextTask(PairScorer(transformer, activation, default_prompt), preprocessor, task)

    @property
    def _settings(self) -> dict[str, Any]:
        """The model-wide settings, in `config_sentence_transformers.json`."""
        return read_settings(self.repository.folder / _MODEL_FILE) if self.entries else {}

    def _text_rules(self, transformer: PreTrainedModel, preprocessor: Preprocessor) -> tuple[int, bool]:
        """Return the most tokens that a text keeps, and whether it is put in lower case."""
        paths = sorted((self.repository.folder / self.subfolder).glob("sentence_*_config.json")) if self.entries else []
        file, settings = (paths[0].name, read_settings(paths[0])) if paths else ("", {})
        output = "last_hidden_state" if self.embeds else "logits"
        expected = {
            "transformer_task": "feature-extraction" if self.embeds else "sequence-classification",
            "module_output_name": "token_embeddings" if self.embeds else "scores",
            "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        }
        self._check_settings(file, settings, ("max_seq_length", "do_lower_case", "unpad_inputs"), expected)
        max_length = self._optional_size(file, settings, "max_seq_length")
        if max_length is None:
            positions = getattr(transformer.config, "max_position_embeddings", None) or -1
            tokenizer: PreTrainedTokenizerBase = preprocessor.processor
            max_length = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
        return int(max_length), bool(settings.get("do_lower_case"))

    def _prompts(self) -> tuple[dict[str, str], str]:
        """Return the prompts by their names, and the text of the default one."""
        stored = self._settings.get("prompts") or {}
        if not isinstance(stored, dict) or not all(isinstance(text, str | None) for text in stored.values()):
            raise InputError(f"the prompts in {_MODEL_FILE} of {self.repository.name} must map names to texts")
        prompts = {"query": "", "document": ""} if self.embeds else {}
        prompts |= {name: text or "" for name, text in stored.items()}
        default_name = self._settings.get("default_prompt_name")
        if default_name is not None and default_name not in list(prompts):
            raise InputError(f"the default_prompt_name of {self.repository.name}, {default_name!r}, names no prompt")
        return prompts, "" if default_name is None else prompts[default_name]

    def _encoder(self, transformer: PreTrainedModel, default_prompt: str) -> SentenceEncoder:
        """Make the embedding model: the transformer, its pooling, and the layers after the pooling."""
        if transformer.config.is_encoder_decoder:
            if type(transformer.config) not in optional("transformers").MODEL_FOR_TEXT_ENCODING_MAPPING:
                raise self._refusal(f"pools the results of {type(transformer).__name__}, which has a decoder")
            transformer = transformer.get_encoder()
        # Dropout does nothing at inference.
        entries = [entry for entry in self.entries[1:] if entry.kind != "Dropout"]
        if not entries or entries[0].kind != "Pooling":
            raise self._refusal(f"has {entries[0].kind if entries else 'nothing'} in place of a Pooling module")
        layers = [self._layer(entry) for entry in entries[1:]]
        return SentenceEncoder(transformer, self._pooling(entries[0]), layers, default_prompt)

    def _pooling(self, entry: _ModuleEntry) -> Pooling:
        """Make the pooling module from its settings, in their current spelling or in the flags of older releases."""
        file, settings = self._module_settings(entry)
        if not settings:
            raise InputError(f"{self.repository.name} lacks {file}, the settings of its pooling")
        width_settings = ("embedding_dimension", "word_embedding_dimension")
        self._check_settings(file, settings, ("pooling_mode", "include_prompt", *_POOLING_FLAGS, *width_settings), {})
        modes = settings.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
        if not isinstance(modes, list):
            modes = [modes]
        elif not modes:
            modes = ["mean"]
        for mode in modes:
            if mode not in _POOLING_FLAGS.values():
                raise self._refusal(f"has the pooling mode {mode!r}")
        return Pooling(modes, bool(settings.get("include_prompt", True)))

    def _layer(self, entry: _ModuleEntry) -> Module:
        """Make a module that follows the pooling, with its weights."""
        file, settings = self._module_settings(entry)
        layer: Module
        if entry.kind == "Normalize":
            self._check_settings(file, settings, (), _SENTENCE_VECTOR_SETTINGS)
            return Normalize()
        if entry.kind == "Dense":
            known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
            self._check_settings(file, settings, known, _SENTENCE_VECTOR_SETTINGS)
            inputs, outputs = (self._size(file, settings, key) for key in ("in_features", "out_features"))
            activation = self._activation(settings.get("activation_function", "torch.nn.Tanh"))
            bias, use_residual = settings.get("bias", True), settings.get("use_residual", False)
            with torch.device("meta"):
                layer = Dense(inputs, outputs, bias, activation, use_residual)
        elif entry.kind == "LayerNorm":
            self._check_settings(file, settings, ("dimension",), {})
            layer = torch.nn.Sequential()
            layer.add_module("norm", torch.nn.LayerNorm(self._size(file, settings, "dimension"), device="meta"))
        else:
            raise self._refusal(f"has the module {entry.kind} after its pooling")
        try:
            layer.load_state_dict(self._weights(entry), assign=True)
        except Exception as error:  # each format's reader fails in its own ways
            raise InputError(f"cannot load {entry.subfolder} of {self.repository.name}: {summary(error)}") from None
        return layer.float()

    def _weights(self, entry: _ModuleEntry) -> dict[str, torch.Tensor]:
        """Fetch and read the weights of one module."""
        for file in ("model.safetensors", "pytorch_model.bin"):
            name = str(PurePosixPath(entry.subfolder, file))
            self.repository.fetch(name)
            if (path := self.repository.folder / name).is_file():
                return _read_tensors(path)
        raise InputError("it has no model.safetensors")

    def _score_activation(self, config: PretrainedConfig) -> Module:
        """Return a cross-encoder's activation. Releases of the library have kept its name in three places."""
        path = (
            self._settings.get("activation_fn")
            or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
        )
        if path:
            return self._activation(path)
        return torch.nn.Sigmoid() if config.num_labels == 1 else torch.nn.Identity()

    def _activation(self, path: object) -> Module:
        """Make the activation that a dotted path names. Only torch's own are known, and nothing is imported."""
        package, _, name = str(path).rpartition(".")
        is_from_torch = f"{package}.".startswith("torch.nn.")
        is_activation = name in (*torch.nn.modules.activation.__all__, "Identity")
        needs_arguments = name in ("MultiheadAttention", "Threshold")
        if not is_from_torch or not is_activation or needs_arguments:
            raise self._refusal(f"has the activation {path!r}")
        activation: Module = getattr(torch.nn, name)()
        return activation

    def _module_settings(self, entry: _ModuleEntry) -> tuple[str, dict[str, Any]]:
        """Return the path of a module's settings within the repository, and the settings."""
        name = str(PurePosixPath(entry.subfolder, "config.json"))
        return name, read_settings(self.repository.folder / name)

    def _check_settings(
        self, file: str, settings: Mapping[str, object], known: Collection[str], fixed: Mapping[str, object]
    ) -> None:
        """Refuse a setting unless it is empty, is `known`, or has its value in `fixed`."""
        for key, value in settings.items():
            if key not in known and value not in (None, {}, [], fixed.get(key)):
                raise self._refusal(f"has {key}={value!r} in {file}")

    def _optional_size(self, file: str, settings: Mapping[str, object], key: str) -> int | None:
        """Return a setting that is a positive integer, or None if it is not set."""
        return None if settings.get(key) is None else self._size(file, settings, key)

    def _size(self, file: str, settings: Mapping[str, object], key: str) -> int:
        """Return a setting that must be a positive integer."""
        value = settings.get(key)
        if type(value) is not int or not 0 < value <= _NO_LIMIT:
            raise InputError(f"{key} in {file} of {self.repository.name} must be a positive integer, not {value!r}")
        return value

    def _refusal(self, finding: str) -> InputError:
        """Return the error for an unsupported feature. `finding` continues a sentence that starts with the model."""
        return InputError(
            f"{self.repository.name} {finding}, which is not supported; --no-head saves its transformer alone"
        )


def from_library(model: SentenceTransformer | CrossEncoder) -> TextTask:
    """Convert a `SentenceTransformer` or a `CrossEncoder` that is in memory.

    Its settings are read from a folder that it saves. Its transformer is used as it is, and is not loaded again.
    """
    with temporary.folder() as scratch:
        try:
            model.save(str(scratch), create_model_card=False)
        except Exception as error:  # each module writes itself
            raise InputError(f"the {type(model).__name__} cannot write its settings: {summary(error)}") from None
        try:
            folder = SentenceFolder.read(Repository(str(scratch)))
            transformer = model[0].auto_model if folder.entries else model.model
            return folder.complete(transformer, preprocessors.load(folder.repository, folder.subfolder, transformer))
        except InputError as error:
            raise InputError(str(error).replace(str(scratch), f"the {type(model).__name__}")) from None


def _scores_pairs(model: PreTrainedModel, preprocessor: Preprocessor) -> bool:
    """Tell whether the model is a classifier that `CrossEncoder` would give plain pairs of texts.

    If the tokenizer has a chat template, `CrossEncoder` renders the pairs with it, so they are not plain.
    """
    if not type(model).__name__.endswith("ForSequenceClassification") or DEFINITION_FILE not in preprocessor.files:
        return False
    return TEMPLATE_FILE not in preprocessor.files and not Tokenizer(preprocessor.files).settings.get("chat_template")


def _class_name(path: str) -> str:
    """Return the class name of a module of sentence-transformers, whose releases keep it in different packages.

    Any other dotted path is returned whole and in quotes, so that it matches no known module.
    """
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else repr(path)


def _subfolder(path: str) -> str:
    """Normalise a module's path. Raise KeyError if it leads out of the model's folder."""
    relative = PurePosixPath(path)
    if relative.is_absolute() or ".." in relative.parts:
        raise KeyError(path)
    return "/".join(relative.parts)


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return dict(optional("safetensors.torch").load(path.read_bytes()))
    return dict(torch.load(path, map_location="cpu", weights_only=True))
