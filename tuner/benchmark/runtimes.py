"""Opens a whole model in each runtime, with that runtime's best settings.

Run as a script, it calls the model once and reports its peak memory. That process's start is timed, so this module
imports a library, even Tilewright, only when the chosen runtime needs it.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import torch

Inputs = Mapping[str, "np.ndarray | torch.Tensor"]  # tensors only where NumPy lacks the dtype
Run = Callable[[Inputs], "np.ndarray | torch.Tensor"]  # calls a model, and returns its first output
_ONEDNN_ISAS = {"avx2": "AVX2", "sse2": "SSE41"}


def tilewright(path: str, threads: int) -> Run:
    served = importlib.import_module("tilewright").load_model(path, threads)
    plain = all(spec.name.isidentifier() for spec in served.inputs)  # or else some lie in containers
    return lambda inputs: first(served(**inputs) if plain else served.run(list(inputs.values())))


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def onnxruntime(path: str, threads: int) -> Run:
    library = import_onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next contestant
    session = library.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


def import_openvino() -> ModuleType:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it would report over the network
    if (isa := os.environ.get("TILEWRIGHT_ISA", "").lower()) in _ONEDNN_ISAS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _ONEDNN_ISAS[isa]
    return importlib.import_module("openvino")


def openvino(path: str, threads: int, floats: str = "f32") -> Run:
    """Compile a model in OpenVINO. `floats` is the precision of everything in it that is not quantised."""
    options = {"INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    model = import_openvino().Core().compile_model(path, "CPU", options | {"INFERENCE_NUM_THREADS": threads})
    names, request = {name for port in model.inputs for name in port.names}, model.create_infer_request()

    def run(inputs: Inputs) -> np.ndarray:
        feed = {name: inputs[name] for name in names & inputs.keys()}
        output: np.ndarray = request.infer(feed, share_inputs=True, share_outputs=True)[0]
        return output

    return run


def inductor(function: Callable[..., object], *args: object, **kwargs: object) -> Callable[..., object]:
    """Compile the function with Inductor for the shapes of these arguments, with its weights frozen."""
    import torch

    compiled = torch.compile(function, mode="max-autotune", dynamic=False)
    with importlib.import_module("tilewright.torch_compat").inductor_config.patch(freezing=True):
        compiled(*args, **kwargs)
    return compiled


def first(result: Any) -> np.ndarray | torch.Tensor:
    """Return the first tensor in a model's result, which may be nested in dictionaries and sequences."""
    while not hasattr(result, "shape"):
        result = next(part for part in (result.values() if isinstance(result, Mapping) else result) if part is not None)
    tensor: np.ndarray | torch.Tensor = result
    return tensor


def _main(runtime: str, threads: str, inputs_file: str, path: str, *more: str) -> None:
    """Call the model once, and print the peak memory.

    For torch's own runtimes, `path` names a module whose function `original` makes the model from `more`.
    """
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
