"""`tune-model`."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilewright import torch_compat
from tilewright.cli.options import DEFAULT_DB, Db, Ray, Threads, Where
from tilewright.errors import Error, InputError

_LENGTHS = "16,128"


def tune_model(
    model: Annotated[str, Argument(help="A Hugging Face name or folder, or a .pt2 file from torch.export.")],
    db: Db = DEFAULT_DB,
    time_limit: Annotated[float, Option(help="Seconds for the whole run, after the model has loaded.")] = 600,
    batch: Annotated[str | None, Option(help="Batch sizes to tune at, such as 1,8. Default: 1, or the file's.")] = None,
    length: Annotated[str | None, Option(help=f"Lengths to tune at. Default: {_LENGTHS}, or the file's.")] = None,
    dtype: Annotated[str | None, Option(help="float32 (the default), float16 or bfloat16.")] = None,
    quantize: Annotated[str | None, Option(help="Tune it as after tilewright.quantize, with this dtype.")] = None,
    group_size: Annotated[int | None, Option(help="Inputs that share a scale. Default: all.")] = None,
    activations: Annotated[str | None, Option(help="Of low-bit layers: float32 (the default) or int8.")] = None,
    trials: Annotated[int | None, Option(help="The most for each operator. Default: 64.")] = None,
    threads: Threads = None,
    seed: int = 0,
    ray: Ray = None,
    where: Where = "cpu",
) -> None:
    """Tune a whole model for tilewright.compile. A second run resumes the first."""
    batches, lengths = _sizes("--batch", batch), _sizes("--length", length)
    if group_size is not None and quantize is None:
        raise InputError("--group-size needs --quantize")
    from tilewright.search.options import Options

    options = Options(trials, time_limit, threads, seed, "normal", "auto", None, progress=True, ray=ray, target=where)
    import torch

    from tilewright.checkpoints import files, folders
    from tilewright.frontend import hugging_face, quantizing
    from tilewright.frontend.tuning import models
    from tilewright.runtime import gpu, targets
    from tilewright.search_space.operators.base import FLOATS, one_of
    from tilewright.workloads.fields import dtype_name

    device = gpu.device() if targets.is_gpu(where) else None
    path, wanted = Path(model), dtype and one_of("--dtype", dtype_name(dtype), FLOATS)
    if path.suffix.lower() == ".pt2" or path.is_file():
        if dtype or quantize or activations:
            raise InputError("a .pt2 file is tuned as it is, with no --dtype, --quantize or --activations")
        module, args, kwargs = _exported(path)
    else:
        if files.is_quantized(path):
            module = folders.load_quantized(path, dtype=wanted, activations=activations, db=db)
        elif activations and not quantize:
            raise InputError("--activations needs --quantize, or a quantised model")
        else:
            module = hugging_face.pretrained(model, getattr(torch, wanted or "float32"))
        if quantize:
            quantizing.quantize(module, quantize, group_size, activations=activations, db=db)
        args, kwargs = (), hugging_face.example_inputs(module, (lengths or _sizes("", _LENGTHS)).sizes[-1])
        if lengths is None and "input_ids" in kwargs and kwargs["input_ids"].shape[1] >= _sizes("", _LENGTHS).sizes[-1]:
            lengths = _sizes("", _LENGTHS)
    if device:
        module = module.to(device)
        args, kwargs = torch_compat.pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
    try:
        result = models.tuned(module, args, kwargs, db, batches, lengths, None, options)
    except KeyboardInterrupt:
        raise Error(f"interrupted; all that was measured is in {db}, and the same command resumes") from None
    models.print_summary(result, stderr=False)


def _sizes(option: str, text: str | None) -> Any:
    from tilewright.search_space.operators.base import Dynamic

    try:
        return None if text is None else Dynamic(*map(int, text.split(",")))
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    except ValueError:
        raise InputError(f"{option} must list positive integers, as in 1,8; not {text!r}") from None


def _exported(path: Path) -> tuple[Any, ...]:
    import torch

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .pt2 file from torch.export.save")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # torch's reader fails in many ways
        raise InputError(f"cannot load {path}: {str(error).strip().partition(chr(10))[0]}") from None
    if program.example_inputs is None:
        raise InputError(f"{path} has no example inputs; give some to tilewright.tune_model")
    return program.module(), *program.example_inputs
