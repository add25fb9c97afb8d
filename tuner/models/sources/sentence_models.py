"""Reads a sentence-transformers folder. Each module and setting is used, known not to matter, or refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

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

Module = torch.nn.Module

_MODEL_FILE = "config_sentence_transformers.json"
_MODEL_SETTINGS = ("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn")
# These say where a model came from, how to compare its vectors, and what to spare when casting it.
_IRRELEVANT_MODEL_SETTINGS = ("__version__", "similarity_fn_name", "keep_in_fp32_modules")
# Each pooling mode under its older spelling, in the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_SENTENCES = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# transformers gives a tokenizer with no limit a length of 1e30.
_NO_LIMIT = 1 << 31
_EXAMPLE_LENGTH = 128


class TextTask(NamedTuple):
    """A model that is ready to be saved, with what its `encode` or `predict` needs."""

    module: Any
    preprocessor: Preprocessor
    task: Task | None

    def example_inputs(self) -> dict[str, torch.Tensor]:
        """Make up a text's tokens."""
        tokenizer = self.preprocessor.prepare
        length = min(_EXAMPLE_LENGTH, tokenizer.model_max_length)
        return example_inputs(self.module, length, tokenizer.model_input_names)


class _Entry(NamedTuple):
    """A module in `modules.json`: the name of its class, and its subfolder."""

    kind: str
    subfolder: str


@dataclass(frozen=True)
class SentenceFolder:
    """What `modules.json` says of a model. One that has no such file has no `entries`."""

    repository: Repository
    entries: tuple[_Entry, ...]

    @classmethod
    def read(cls, repository: Repository) -> SentenceFolder:
        path = repository.folder / "modules.json"
        if (listed := read_json(path)) is None:
            return cls(repository, ())
        try:
            entries = tuple(_Entry(_class_name(entry["type"]), _subfolder(entry["path"])) for entry in listed)
        except (AttributeError, KeyError, TypeError):
            entries = ()
        if not entries:
            raise InputError(f"{path} must list modules, each with a type and a path within the folder")
        if entries[0].kind not in ("Transformer", "MLMTransformer"):
            raise InputError(f"{repository.name} starts with the module {entries[0].kind}; only Transformer is read")
        return cls(repository, entries)

    @property
    def subfolder(self) -> str:
        """Where the transformer's files are."""
        return self.entries[0].subfolder if self.entries else ""

    @property
    def embeds(self) -> bool:
        """Whether the model makes vectors of texts, so that its transformer is used without a head."""
        kind = self._settings.get("model_type", "SentenceTransformer")
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            raise self._refusal(f"is a {kind}")
        return bool(self.entries) and kind == "SentenceTransformer"

    def complete(self, transformer: Any, preprocessor: Preprocessor) -> TextTask:
        """Add the folder's other modules to its transformer. Any classifier of texts can serve as a cross-encoder."""
        if not self.entries and not _scores_pairs(transformer, preprocessor):
            return TextTask(transformer, preprocessor, None)
        if DEFINITION_FILE not in preprocessor.files:
            raise self._refusal(f"has no tokenizer that can be written as {DEFINITION_FILE}")
        self._check(_MODEL_FILE, self._settings, (*_MODEL_SETTINGS, *_IRRELEVANT_MODEL_SETTINGS), {})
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
            truncate_dim=self._count(_MODEL_FILE, self._settings, "truncate_dim"),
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
        return read_settings(self.repository.folder / _MODEL_FILE) if self.entries else {}

    def _text_rules(self, transformer: Any, preprocessor: Preprocessor) -> tuple[int, bool]:
        """Return the most tokens that a text keeps, and whether it is put in lower case."""
        paths = sorted((self.repository.folder / self.subfolder).glob("sentence_*_config.json")) if self.entries else []
        name, settings = (paths[0].name, read_settings(paths[0])) if paths else ("", {})
        output = "last_hidden_state" if self.embeds else "logits"
        expected = {
            "transformer_task": "feature-extraction" if self.embeds else "sequence-classification",
            "module_output_name": "token_embeddings" if self.embeds else "scores",
            "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        }
        self._check(name, settings, ("max_seq_length", "do_lower_case", "unpad_inputs"), expected)
        max_length = self._count(name, settings, "max_seq_length")
        if max_length is None:
            positions = getattr(transformer.config, "max_position_embeddings", None) or -1
            max_length = min(preprocessor.prepare.model_max_length, positions if positions > 0 else _NO_LIMIT)
        return int(max_length), bool(settings.get("do_lower_case"))

    def _prompts(self) -> tuple[dict[str, str], str]:
        """Return the prompts by their names, and the text of the default one."""
        given = self._settings.get("prompts") or {}
        if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
            raise InputError(f"the prompts in {_MODEL_FILE} of {self.repository.name} must map names to texts")
        prompts = {"query": "", "document": ""} if self.embeds else {}
        prompts |= {name: text or "" for name, text in given.items()}
        default_name = self._settings.get("default_prompt_name")
        if default_name is not None and default_name not in list(prompts):
            raise InputError(f"the default_prompt_name of {self.repository.name}, {default_name!r}, names no prompt")
        return prompts, "" if default_name is None else prompts[default_name]

    def _encoder(self, transformer: Any, default_prompt: str) -> SentenceEncoder:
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

    def _pooling(self, entry: _Entry) -> Pooling:
        name, settings = self._module_settings(entry)
        if not settings:
            raise InputError(f"{self.repository.name} lacks {name}, the settings of its pooling")
        widths = ("embedding_dimension", "word_embedding_dimension")
        self._check(name, settings, ("pooling_mode", "include_prompt", *_POOLING_FLAGS, *widths), {})
        modes = settings.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
        modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
        for mode in modes:
            if mode not in _POOLING_FLAGS.values():
                raise self._refusal(f"has the pooling mode {mode!r}")
        return Pooling(modes, bool(settings.get("include_prompt", True)))

    def _layer(self, entry: _Entry) -> Module:
        """Make a module that follows the pooling, with its weights."""
        name, settings = self._module_settings(entry)
        layer: Module
        if entry.kind == "Normalize":
            self._check(name, settings, (), _ON_SENTENCES)
            return Normalize()
        if entry.kind == "Dense":
            known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
            self._check(name, settings, known, _ON_SENTENCES)
            inputs, outputs = (self._size(name, settings, key) for key in ("in_features", "out_features"))
            activation = self._activation(settings.get("activation_function", "torch.nn.Tanh"))
            with torch.device("meta"):
                layer = Dense(
                    inputs, outputs, settings.get("bias", True), activation, settings.get("use_residual", False)
                )
        elif entry.kind == "LayerNorm":
            self._check(name, settings, ("dimension",), {})
            layer = torch.nn.Sequential()
            layer.add_module("norm", torch.nn.LayerNorm(self._size(name, settings, "dimension"), device="meta"))
        else:
            raise self._refusal(f"has the module {entry.kind} after its pooling")
        try:
            layer.load_state_dict(self._weights(entry), assign=True)
        except Exception as error:  # each format's reader fails in its own ways
            raise InputError(f"cannot load {entry.subfolder} of {self.repository.name}: {summary(error)}") from None
        return layer.float()

    def _weights(self, entry: _Entry) -> dict[str, torch.Tensor]:
        for file in ("model.safetensors", "pytorch_model.bin"):
            name = str(PurePosixPath(entry.subfolder, file))
            self.repository.fetch(name)
            if (path := self.repository.folder / name).is_file():
                return dict(_tensors(path))
        raise InputError("it has no model.safetensors")

    def _score_activation(self, config: Any) -> Module:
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
        known = (*torch.nn.modules.activation.__all__, "Identity")
        if (
            not f"{package}.".startswith("torch.nn.")
            or name not in known
            or name in ("MultiheadAttention", "Threshold")
        ):
            raise self._refusal(f"has the activation {path!r}")
        activation: Module = getattr(torch.nn, name)()
        return activation

    def _module_settings(self, entry: _Entry) -> tuple[str, dict[str, Any]]:
        name = str(PurePosixPath(entry.subfolder, "config.json"))
        return name, read_settings(self.repository.folder / name)

    def _check(self, file: str, settings: Mapping[str, Any], known: Collection[str], fixed: Mapping[str, Any]) -> None:
        """Refuse a setting unless it is empty, is `known`, or has its value in `fixed`."""
        for key, value in settings.items():
            if key not in known and value not in (None, {}, [], fixed.get(key)):
                raise self._refusal(f"has {key}={value!r} in {file}")

    def _count(self, file: str, settings: Mapping[str, Any], key: str) -> int | None:
        return None if settings.get(key) is None else self._size(file, settings, key)

    def _size(self, file: str, settings: Mapping[str, Any], key: str) -> int:
        value = settings.get(key)
        if type(value) is not int or not 0 < value <= _NO_LIMIT:
            raise InputError(f"{key} in {file} of {self.repository.name} must be a positive integer, not {value!r}")
        return value

    def _refusal(self, finding: str) -> InputError:
        return InputError(
            f"{self.repository.name} {finding}, which is not supported; --no-head saves its transformer alone"
        )


def from_library(model: Any) -> TextTask:
    """Take a `SentenceTransformer` or a `CrossEncoder` by the folder that it writes, but around its own transformer."""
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


def _scores_pairs(model: Any, preprocessor: Preprocessor) -> bool:
    """Whether `CrossEncoder` would give this model plain pairs. It renders them by a chat template if there is one."""
    if not type(model).__name__.endswith("ForSequenceClassification") or DEFINITION_FILE not in preprocessor.files:
        return False
    return TEMPLATE_FILE not in preprocessor.files and not Tokenizer(preprocessor.files).settings.get("chat_template")


def _class_name(path: str) -> str:
    """Shorten the dotted path of one of the library's own modules, which its releases keep in different packages."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else repr(path)


def _subfolder(path: str) -> str:
    relative = PurePosixPath(path)
    if relative.is_absolute() or ".." in relative.parts:
        raise KeyError(path)
    return "/".join(relative.parts)


def _tensors(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return optional("safetensors.torch").load(path.read_bytes())
    return torch.load(path, map_location="cpu", weights_only=True)
