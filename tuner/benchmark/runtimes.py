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
Run = Callable[[], Any]  # gives the first output


def tilewright(path: str, inputs: Inputs, threads: int) -> Run:
    served = importlib.import_module("tilewright").load_model(path, threads)
    plain = all(name.isidentifier() for name in inputs)  # or else some lie in containers
    return lambda: first(served(**inputs) if plain else served.run(list(inputs.values())))


def onnxruntime(path: str, inputs: Inputs, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = importlib.import_module("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next contestant
    session = library.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {each.name: inputs[each.name] for each in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def import_openvino() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it would report over the network
    return importlib.import_module("openvino")


def openvino(path: str, inputs: Inputs, threads: int) -> Run:
    # Left alone, it computes in bfloat16 where the CPU has that.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    model = import_openvino().Core().compile_model(path, "CPU", options | {"INFERENCE_NUM_THREADS": threads})
    feed = {name: inputs[name] for each in model.inputs for name in each.names & inputs.keys()}
    request = model.create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def inductor(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Run:
    """For these very shapes, with the weights frozen."""
    import torch

    compiled = torch.compile(function, mode="max-autotune", dynamic=False)
    with importlib.import_module("tilewright.torch_compat").inductor_config.patch(freezing=True):
        compiled(*args, **kwargs)
    return lambda: first(compiled(*args, **kwargs))


def first(result: Any) -> Any:
    while not hasattr(result, "shape"):
        result = next(each for each in (result.values() if isinstance(result, Mapping) else result) if each is not None)
    return result


def _main(runtime: str, threads: str, inputs_file: str, path: str, source: str = "") -> None:
    """For torch's own runtimes, `path` names a module whose function `original` makes the model from `source`."""
    if runtime in ("eager", "inductor"):
        import torch

        torch.set_num_threads(int(threads))
        torch.set_grad_enabled(False)
        model, (args, kwargs) = importlib.import_module(path).original(source), torch.load(f"{inputs_file}.pt")
        model(*args, **kwargs) if runtime == "eager" else inductor(model, *args, **kwargs)
    else:
        import numpy as np

        globals()[runtime](path, dict(np.load(f"{inputs_file}.npz")), int(threads))()
    with open("/proc/self/status") as status:  # noqa: PTH123
        print("peak", next(line.split()[1] for line in status if line.startswith("VmHWM")), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
