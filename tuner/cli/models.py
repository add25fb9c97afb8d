"""The commands for whole models: `tune-model`, `build` and `bench-model`."""

import contextlib
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilewright import temporary
from tilewright.cli.options import DEFAULT_DB, Db, Format, OutputFormat, Ray, Seed, TargetDevice, Threads
from tilewright.cli.sources import Loaded, Source, is_quantized, recipe_of
from tilewright.errors import Error, InputError
from tilewright.quantization.recipe import Recipe
from tilewright.records import output, text
from tilewright.records.profile import Profile
from tilewright.records.reports import columns
from tilewright.search_space.specs import Dynamic
from tilewright.workloads.fields import dtype_name

_LENGTHS = (16, 128)
_GAIN_SECONDS, _GAIN_ROUNDS = 5, 15

Model = Annotated[str, Argument(help="A Hugging Face name or folder, a .gguf file, or a .pt2 file from torch.export.")]
TimeLimit = Annotated[float, Option(help="Seconds for tracing and tuning, after the model has loaded.")]
Batches = Annotated[str | None, Option(help="Batch sizes to tune at, such as 1,8. Default: 1, or the file's.")]
Lengths = Annotated[str | None, Option(help="Lengths to tune at. Default: 16,128, or the file's.")]
Dtype = Annotated[str | None, Option(help="float32 (the default), float16 or bfloat16.")]
Quantize = Annotated[str | None, Option(help="Quantise the weights to this dtype first, as tilewright.quantize does.")]
GroupSize = Annotated[int | None, Option(help="Inputs that share a scale. Default: all.")]
Activations = Annotated[
    str | None, Option(help="The dtype of low-bit layers' inputs: float32 or int8. Default: int8 for GGUF.")
]
Calibration = Annotated[
    str | None, Option(help="Images in a folder, or texts in a file (a tab makes a pair), to fit the quantisation to.")
]
Head = Annotated[bool, Option(help="Keep the head for its task. Without it, the model gives hidden states.")]
ImageSize = Annotated[int | None, Option(min=1, max=16384, help="The side of its images. Default: its processor's.")]
Trials = Annotated[int | None, Option(help="The most candidates for each operator. Default: 64.")]


def tune_model(
    model: Model,
    db: Db = DEFAULT_DB,
    time_limit: TimeLimit = 600,
    batch: Batches = None,
    length: Lengths = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    activations: Activations = None,
    head: Head = True,
    image_size: ImageSize = None,
    trials: Trials = None,
    threads: Threads = None,
    seed: Seed = 0,
    ray: Ray = None,
    target_device: TargetDevice = "cpu",
) -> None:
    """Tune a whole model for tilewright.compile and save_model. A second run resumes the first."""
    batches, lengths = _sizes("--batch", batch), _sizes("--length", length)
    source = Source(model, dtype, recipe_of(quantize, group_size, activations), activations, head, image_size)
    from tilewright.search.options import Options

    options = Options(
        trials, time_limit, threads, seed, "normal", "auto", None, progress=True, ray=ray, target=target_device
    )
    from tilewright.dynamo import compiled
    from tilewright.eager.calls import map_tensors
    from tilewright.models.tuning import tune
    from tilewright.models.tuning.requests import usage_of
    from tilewright.runtime import gpu, targets

    device = gpu.device() if targets.is_gpu(target_device) else None
    loaded, lengths = _load(source, db, lengths, one_call=False)
    module, call = loaded.module, (loaded.args, loaded.kwargs)
    if device:
        module, call = module.to(device), map_tensors(lambda tensor: tensor.to(device), call)
    usage = usage_of(module, *call, batches, lengths)
    with _resumable(db):
        result, profile = tune.tune(module, usage, db, options, name=source.name)
    tune.print_summary(result, stderr=False)

    def run(model: object) -> None:
        for request in usage.requests:
            request(model)
        if device:
            gpu.finish()

    if not ray:  # this machine may be none of the cluster's
        fast = compiled.compile(module, db, threads=threads)
        _print_gain(module, lambda: run(module), lambda: run(fast), db, profile, threads)


def build(
    model: Model,
    folder: Annotated[Path, Option("--output", "-o", help="The saved model's folder.")],
    db: Db = DEFAULT_DB,
    time_limit: TimeLimit = 600,
    batch: Batches = None,
    length: Lengths = None,
    dtype: Annotated[str | None, Option(help="float32 (the default), float16, or bfloat16 as under autocast.")] = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    activations: Activations = None,
    calibration: Calibration = None,
    max_error: Annotated[
        float | None, Option(help="Leave layers unquantised until the output changes by no more, as in 0.02.")
    ] = None,
    embeddings: Annotated[
        str | None,
        Option(help="With --quantize, the dtype of a language model's embeddings: int8 (the default), or float."),
    ] = None,
    cache_dtype: Annotated[
        str | None,
        Option(help="The dtype of a language model's keys and values. Default: float16 with low-bit weights."),
    ] = None,
    head: Head = True,
    image_size: ImageSize = None,
    trials: Trials = None,
    threads: Threads = None,
    seed: Seed = 0,
    ray: Ray = None,
) -> None:
    """Tune a whole model, and save it for tilewright.load_model. A second run resumes the first."""
    batches, lengths = _sizes("--batch", batch), _sizes("--length", length)
    calibrated = calibration is not None
    recipe = recipe_of(quantize, group_size, activations, calibration, max_error, embeddings)
    in_bfloat16 = dtype is not None and dtype_name(dtype) == "bfloat16"
    autocast = in_bfloat16 and (recipe.has_fixed_steps if recipe else not is_quantized(model))
    activations = recipe.activations if recipe else activations
    source = Source(model, dtype, recipe, activations, head, image_size, calibration, autocast)
    from tilewright.search.options import Options

    options = Options(trials, time_limit, threads, seed, "normal", "auto", None, progress=True, ray=ray)
    from tilewright.capture.examples import Example
    from tilewright.measure.pool import thread_count
    from tilewright.models.saving import draft
    from tilewright.models.saving.captured_model import CapturedModel
    from tilewright.models.saving.save import save
    from tilewright.models.tuning import tune
    from tilewright.models.tuning.requests import usage_of
    from tilewright.runtime.saved_model import load_model
    from tilewright.search import display

    with draft.draft(folder):  # a folder that cannot be written is named before the tuning
        pass
    loaded, lengths = _load(source, db, lengths, one_call=True)
    draft.check(folder, loaded.files)
    if calibrated:
        for line in f"quantised {loaded.report}".splitlines():
            columns.print_paragraph(line)
    with _resumable(db), source.precision():
        cache_dtype = dtype_name(cache_dtype) if cache_dtype else None
        captured = CapturedModel(loaded.module, loaded.args, loaded.kwargs, cache_dtype=cache_dtype)
        usage = usage_of(loaded.module, loaded.args, loaded.kwargs, batches, lengths)
        result, profile = tune.tune(loaded.module, usage, db, options, name=source.name, saved=captured)
        origin = source.fields(loaded)
        save(captured, folder, db, thread_count(threads), source=origin, files=loaded.files, task=loaded.task)
    display.print_summary(result.results, stderr=False)  # saving has named what it left untuned, or to torch
    served = load_model(folder)
    columns.print_paragraph(f"saved in {folder}: {', '.join(f'{x.name} {x.dtype} {x}' for x in served.inputs)}")
    example = captured.example
    calls = [Example(loaded.module, *call).tensors for call in usage.calls]
    if calibrated or autocast:  # the gain is over the model that the user has
        example = Example(source.in_float32().load(db, 1, one_call=True).module, loaded.args, loaded.kwargs)

    def eager() -> list[object]:
        return [example.call(tensors) for tensors in calls]

    _print_gain(example.model, eager, lambda: [served.run(tensors) for tensors in calls], db, profile, threads)


def bench_model(
    model: Annotated[str, Argument(help="A saved model's folder, or what `build` takes.")],
    db: Db = DEFAULT_DB,
    batch: Annotated[int | None, Option(min=1, help="The batch size. Default: 1, or the file's.")] = None,
    length: Annotated[int | None, Option(min=1, help="The number of tokens. Default: 128, or the file's.")] = None,
    head: Head = True,
    calibration: Annotated[
        Path | None, Option(help="Calibration data for the peers of an int8 model. Default: the model's own.")
    ] = None,
    inputs: Annotated[
        Path | None, Option(help="A text file or a folder of images to measure times and errors on.")
    ] = None,
    threads: Threads = None,
    peers: Annotated[str, Option(help="Runtimes to compare with, if installed.")] = "inductor,onnxruntime,openvino",
    seconds: Annotated[float, Option(min=0, max=3600, help="Seconds of timing.")] = 20,
    output_format: OutputFormat = Format.table,
) -> None:
    """Time a whole model beside eager and other runtimes, with errors, start-up times and peak memory."""
    from tilewright.benchmark import models
    from tilewright.cli import samples
    from tilewright.measure.pool import thread_count
    from tilewright.models.saving.captured_model import CapturedModel
    from tilewright.models.saving.save import save
    from tilewright.runtime.saved import folder as folders

    names, count, folder = models.checked_peers(peers), thread_count(threads), Path(model)
    saved = folders.holds_model(folder)
    fields: Any = folders.read(folder)["source"] if saved else {"model": model, "head": head}
    source = _source_of(folder, fields)
    loaded = source.load(db, _LENGTHS[-1], one_call=True)
    calibration = calibration or (Path(fields["calibration"]) if fields.get("calibration") else None)

    def reader(path: Path | None) -> Any:
        return path and functools.partial(samples.batches, path, loaded.module, loaded.preprocessor, exact=True)

    precision = models.Precision(_precision(fields), reader(calibration), reader(inputs or calibration))
    with temporary.folder() as scratch:
        if not saved:
            folder = scratch / "model"
            save(CapturedModel(loaded.module, loaded.args, loaded.kwargs), folder, db, count)
        starter = ["tilewright.cli.models", json.dumps(dataclasses.asdict(source))]
        rows = models.compare(folder, loaded, (batch, length), names, precision, count, seconds, scratch, starter)
    if output_format is Format.table:
        columns.print_table(
            list(map(models.for_people, rows)), columns.TableLayout(wrapped=("note",), optional=("quartiles",))
        )
    else:
        output.write(rows, output_format)


def original(fields: str) -> Any:
    """Load the torch module of a source, for the processes whose start `bench-model` times."""
    return Source(**json.loads(fields)).load(DEFAULT_DB, _LENGTHS[-1], one_call=True).module


def _precision(source: Mapping[str, Any]) -> str:
    """Return the precision that the peers of a saved model must run in."""
    if source.get("recipe") and Recipe.from_dict(source["recipe"]).is_all_int8:
        return "int8"
    return dtype_name(source.get("dtype") or "float32")


def _source_of(folder: Path, source: Mapping[str, Any]) -> Source:
    """Return the saved model's original in float32, which the peers start from."""
    fields = {name: value for name, value in source.items() if name in ("model", "head", "image_size")}
    if not fields["model"]:
        raise InputError(
            f"{folder} was not saved from a Hugging Face model or a .pt2 file, so there is no original to compare with"
        )
    return Source(**fields)


def _load(source: Source, db: Path, lengths: Dynamic | None, one_call: bool) -> tuple[Loaded, Dynamic | None]:
    """Load the model. Return it with the lengths to tune at, which by default are `_LENGTHS` for a text model."""
    loaded = source.load(db, (lengths.sizes if lengths else _LENGTHS)[-1], one_call=one_call)
    made_up = "input_ids" in loaded.kwargs and hasattr(loaded.module, "config")
    if lengths is None and made_up and loaded.kwargs["input_ids"].shape[1] >= _LENGTHS[-1]:
        lengths = Dynamic(*_LENGTHS)
    return loaded, lengths


@contextlib.contextmanager
def _resumable(db: Path) -> Iterator[None]:
    """Turn an interrupt into an error that says how to resume."""
    try:
        yield
    except KeyboardInterrupt:
        raise Error(f"interrupted; all that was measured is in {db}, and the same command resumes") from None


def _print_gain(
    module: object,
    eager: Callable[[], object],
    ours: Callable[[], object],
    db: Path,
    profile: Profile | None,
    threads: int | None,
) -> None:
    """Time the model in eager and on its kernels, and print and record that. Each function makes all tuned calls."""
    from tilewright.eager.calls import at_threads, evaluating
    from tilewright.measure import timing
    from tilewright.measure.pool import thread_count
    from tilewright.models.tuning import profiles

    with at_threads(thread_count(threads)), evaluating(module):
        ours()
        samples = timing.interleave([eager, ours], _GAIN_SECONDS, _GAIN_ROUNDS)
    before, after = map(statistics.median, samples)
    if profile:
        profiles.add_timings(db, profile, before, after)
    times = f"{text.duration(after)} against {text.duration(before)}"
    columns.print_paragraph(
        f"end to end: {text.times(timing.ratio(*samples))} eager, {times} for one call at each tuned size"
    )


def _sizes(option: str, text: str | None) -> Dynamic | None:
    """Parse the value of an option that lists sizes."""
    try:
        return None if text is None else Dynamic(*map(int, text.split(",")))
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    except ValueError:
        raise InputError(f"{option} must list positive integers, as in 1,8; not {text!r}") from None
