"""This module loads a float model of transformers whole, or not at all.

On its own, transformers fills a missing tensor with random numbers and skips an unexpected one, and only logs that.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from tilewright.errors import InputError
from tilewright.json_files import read_settings
from tilewright.models.sources.hugging_face import generates
from tilewright.models.sources.repository import Repository
from tilewright.transformers_compat import declared_class, optional, refuse_own_code, summary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAMES_SHOWN = 6
# Checkpoints often keep the pooler and the heads of their pretraining, which the declared class never reads.
_PRETRAINING_LEFTOVERS = re.compile(
    r"(\w+\.)?pooler\.|cls\.(predictions|seq_relationship)\.|lm_head\.(dense\.|layer_norm\.|decoder\.|bias$)"
)
# Only training reads these: the vector that masks a speech model's inputs, and a batch norm's counter.
_TRAINING_ONLY = ("masked_spec_embed", "num_batches_tracked")
# This maps an adapter's task_type to the class of peft that loads the adapter with its base model.
_ADAPTER_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoPeftModelForFeatureExtraction",
    "QUESTION_ANS": "AutoPeftModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
    "TOKEN_CLS": "AutoPeftModelForTokenClassification",
}


def load(repository: Repository, subfolder: str, dtype: torch.dtype, head: bool) -> PreTrainedModel:
    """Load the class that the configuration declares. If `head` is False, load the class that `AutoModel` would."""
    transformers, name = optional("transformers"), repository.name
    transformers.logging.disable_progress_bar()
    folder, options = repository.folder / subfolder, {"subfolder": subfolder, "trust_remote_code": False}
    try:
        if not (settings := read_settings(folder / "config.json")):
            raise InputError("it has no config.json")
        refuse_own_code(settings)
        config = transformers.AutoConfig.from_pretrained(name, **options)
        model_class = declared_class(config)
        if not head and not model_class.__name__.endswith("EncoderModel"):
            model_class = transformers.MODEL_MAPPING[type(config)]
        with _without_load_report():
            model, report = model_class.from_pretrained(
                name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        _refuse_partial(model, report, head)
        if generates(model) and (generation := read_settings(folder / "generation_config.json")):
            # transformers ignores this file if it cannot parse it, and the model would then have other end tokens.
            model.generation_config = transformers.GenerationConfig.from_dict(generation)
    except InputError as error:
        raise InputError(f"cannot load the model {name!r}: {error}") from None
    except Exception as error:  # transformers checks a model in many ways
        raise InputError(f"cannot load the model {name!r}: {summary(error)}") from None
    return model.eval()


def refuse_adapter(repository: Repository, subfolder: str) -> None:
    """Refuse a PEFT adapter. Depending on what is installed, transformers would ignore it or leave it unmerged."""
    if not (settings := read_settings(repository.folder / subfolder / "adapter_config.json")):
        return
    loader = _ADAPTER_CLASSES.get(str(settings.get("task_type")), "AutoPeftModel")
    base = settings.get("base_model_name_or_path")
    adapter = str(repository.folder.absolute() / subfolder) if repository.is_local else repository.name
    raise InputError(
        f"{repository.name} is a PEFT adapter for {base}. Merge it, and give the merged folder: "
        f'peft.{loader}.from_pretrained({adapter!r}).merge_and_unload().save_pretrained("merged"); '
        f'transformers.AutoTokenizer.from_pretrained({base!r}).save_pretrained("merged")'
    )


def _refuse_partial(model: PreTrainedModel, report: dict[str, Any], head: bool) -> None:
    """Refuse a model unless all its tensors came from the checkpoint, and it used all that matter in the checkpoint.

    Args:
        report: The loading information that `from_pretrained` returned.
    """
    missing = {name for name in report["missing_keys"] if not name.endswith(_TRAINING_ONLY)}
    unexpected = {
        name
        for name in report["unexpected_keys"]
        if not name.endswith(_TRAINING_ONLY) and not _PRETRAINING_LEFTOVERS.match(name)
    }
    mismatched = {
        name: f"{name} {tuple(stored)} for {tuple(needed)}" for name, stored, needed in report["mismatched_keys"]
    }
    missing -= _remove_untrained_pooler(model, missing)
    if not head:
        unexpected = {name for name in unexpected if _is_in_body(name, model)}

    problems = []
    if missing:
        problems.append(f"its checkpoint lacks {_listed(missing)}")
    if mismatched:
        problems.append(f"its checkpoint has other shapes than its configuration: {_listed(mismatched.values())}")
    if unexpected:
        problems.append(f"{type(model).__name__} has no place for {_listed(unexpected)}")
    if problems and not any(_is_in_body(name, model) for name in (*missing, *mismatched, *unexpected)):
        problems.append("--no-head takes the model without its head")
    if problems:
        raise InputError("; ".join(problems))


def _remove_untrained_pooler(model: PreTrainedModel, missing: set[str]) -> set[str]:
    """Remove an optional pooler that the checkpoint lacks and that no head reads. Return the names of its tensors."""
    has_encoder = model.config.is_encoder_decoder and hasattr(model, "encoder")
    owner, prefix = (model.encoder, "encoder.pooler.") if has_encoder else (model, "pooler.")
    names = {name for name in model.state_dict() if name.startswith(prefix)}
    if not names or not names <= missing or "add_pooling_layer" not in inspect.signature(type(owner)).parameters:
        return set()
    owner.pooler = None
    return names


def _is_in_body(tensor_name: str, model: PreTrainedModel) -> bool:
    """Tell whether a tensor belongs to the base model under the head. Its name may lack the base model's prefix."""
    if model.config.model_type == "timm_wrapper":  # its head is within the wrapped model
        heads = model.config.pretrained_cfg.get("classifier") or []
        heads = [heads] if isinstance(heads, str) else heads
        return not any(tensor_name.startswith(f"timm_model.{name}.") for name in heads)
    submodule_names = {name.partition(".")[0] for name in model.base_model.state_dict()}
    return tensor_name.partition(".")[0] in {model.base_model_prefix, *submodule_names}


def _listed(names: Collection[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


@contextlib.contextmanager
def _without_load_report() -> Iterator[None]:
    """Silence transformers' table of missing and unexpected tensors, since each is judged here."""
    logging = optional("transformers").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
