"""Exports a model to the file that a peer serves, in float32 or quantised by that peer's own tools."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.benchmark import runtimes
from tilewright.capture.examples import Example


def exported(peer: str, example: Example, folder: Path, calibration: Sequence[runtimes.Inputs] | None = None) -> Path:
    """Export the model for the example's shapes, and return the file. With `calibration` it is quantised to int8."""

    class FirstOutput(torch.nn.Module):
        """The model, reduced to its first output."""

        def __init__(self) -> None:
            super().__init__()
            self.model = example.model

        def forward(self, *tensors: torch.Tensor) -> object:
            return runtimes.first(example.call(tensors))

    module, path = FirstOutput(), folder / f"{peer}.onnx"
    module.training = False
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        traced = peer == "openvino" or calibration is not None
        options: Any = {"dynamo": False, "training": torch.onnx.TrainingMode.PRESERVE} if traced else {"verbose": False}
        torch.onnx.export(module, tuple(example.tensors), str(path), input_names=example.names, **options)
        if peer == "openvino":
            return _for_openvino(path, calibration)
        return path if calibration is None else _for_onnxruntime(path, calibration)


def _for_openvino(path: Path, calibration: Sequence[runtimes.Inputs] | None) -> Path:
    """Convert the model at `path` for OpenVINO, and return the new file. With `calibration`, NNCF quantises it."""
    library = runtimes.import_openvino()
    model = library.convert_model(path)
    if calibration is not None:
        nncf = importlib.import_module("nncf")
        nncf.set_log_level(logging.ERROR)
        names = {name for port in model.inputs for name in port.names}
        feeds = [{name: x for name, x in inputs.items() if name in names} for inputs in calibration]
        attends = any(node.get_type_name() in ("Softmax", "ScaledDotProductAttention") for node in model.get_ops())
        model = nncf.quantize(model, nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER if attends else None)
    library.save_model(model, path := path.with_suffix(".xml"), compress_to_fp16=False)
    return path


def _for_onnxruntime(path: Path, calibration: Sequence[runtimes.Inputs]) -> Path:
    """Quantise as ONNX Runtime's manual advises: with dynamic ranges for transformers, and otherwise static ones."""
    runtimes.import_onnxruntime()
    tools, result = importlib.import_module("onnxruntime.quantization"), path.with_suffix(".int8.onnx")
    graph = importlib.import_module("onnx").load(path, load_external_data=False).graph
    if any(node.op_type == "Softmax" for node in graph.node):
        tools.quantize_dynamic(path, result, op_types_to_quantize=["MatMul"], per_channel=True)
        return result
    feeds = ({port.name: feed[port.name] for port in graph.input} for feed in calibration)

    class Reader:
        """Hands the calibration inputs to ONNX Runtime's quantiser, one at a time."""

        def get_next(self) -> runtimes.Inputs | None:
            return next(feeds, None)

    tools.quant_pre_process(path, prepared := path.with_suffix(".prepared.onnx"), skip_symbolic_shape=True)
    tools.quantize_static(prepared, result, Reader(), per_channel=True, activation_type=tools.QuantType.QUInt8)
    return result
