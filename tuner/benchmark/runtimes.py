"""Opens a whole model in each runtime, at its best. As a script, it answers once and reports its peak memory.

It imports nothing but what the runtime needs, Tilewright included, since its start is timed.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

Inputs = Mapping[str, Any]  # NumPy arrays
Run = Callable[[Inputs], Any]  # gives the first output
_ONEDNN_ISAS = {"avx2": "AVX2", "sse2": "SSE41"}


def tilewright(path: str, threads: int) -> Run:
    served = importlib.import_module("tilewright").load_model(path, threads)
    plain = all(each.name.isidentifier() for each in served.inputs)  # or else some lie in containers
    return lambda inputs: first(served(**inputs) if plain else served.run(list(inputs.values())))


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def onnxruntime(path: str, threads: int) -> Run:
    library = import_onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next contestant
    session = library.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


def import_openvino() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it would report over the network
    if (isa := os.environ.get("TILEWRIGHT_ISA", "").lower()) in _ONEDNN_ISAS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _ONEDNN_ISAS[isa]
    return importlib.import_module("openvino")


def openvino(path: str, threads: int, floats: str = "f32") -> Run:
    """`floats` is the precision of all that is not quantised."""
    options = {"INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    model = import_openvino().Core().compile_model(path, "CPU", options | {"INFERENCE_NUM_THREADS": threads})
    names, request = {name for each in model.inputs for name in each.names}, model.create_infer_request()

    def run(inputs: Inputs) -> Any:
        return request.infer(
            {name: inputs[name] for name in names & inputs.keys()}, share_inputs=True, share_outputs=True
        )[0]

    return run


def inductor(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """For these very shapes, with the weights frozen."""
    import torch

    compiled = torch.compile(function, mode="max-autotune", dynamic=False)
    with importlib.import_module("tilewright.torch_compat").inductor_config.patch(freezing=True):
        compiled(*args, **kwargs)
    return compiled


def first(result: Any) -> Any:
    while not hasattr(result, "shape"):
        result = next(each for each in (result.values() if isinstance(result, Mapping) else result) if each is not None)
    return result


def _main(runtime: str, threads: str, inputs_file: str, path: str, *more: str) -> None:
    """For torch's own runtimes, `path` names a module whose function `original` makes the model from `more`."""
    if runtime in ("eager", "inductor"):
        import torch

        torch.set_num_threads(int(threads))
        torch.set_grad_enabled(False)
        model, (args, kwargs) = importlib.import_module(path).original(*more), torch.load(f"{inputs_file}.pt")
        model(*args, **kwargs) if runtime == "eager" else inductor(model, *args, **kwargs)
    else:
        import numpy as np

        globals()[runtime](path, int(threads), *more)(dict(np.load(f"{inputs_file}.npz")))
    with open("/proc/self/status") as status:  # noqa: PTH123
        print("peak", next(line.split()[1] for line in status if line.startswith("VmHWM")), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
