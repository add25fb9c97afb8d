"""Calibration leaves in floats the layers that int8 would not speed up."""

import pytest
from torch import nn, randn

import tilewright as tw
from tilewright.quantization.int8 import savings
from tilewright.search_space.hardware import Hardware

WITH_VNNI, WITHOUT_VNNI = Hardware("test", "avx512", ("avx512_vnni",)), Hardware("test", "avx2")


@pytest.fixture
def left_in_floats(monkeypatch):
    def calibrate(hardware, layers, shape, **options):
        monkeypatch.setattr(savings, "detect", lambda: hardware)
        model, batches = nn.Sequential(*layers).eval(), [randn(shape) for _ in range(2)]
        report = tw.quantize(model, "int8", activations="int8", calibration=batches, **options)
        assert all("save no time" in reason for reason in report.wide.values())
        assert all(type(model.get_submodule(name)) in (nn.Linear, nn.Conv2d) for name in report.wide)
        return list(report.wide)

    return calibrate


@pytest.mark.parametrize("hardware", [WITH_VNNI, WITHOUT_VNNI])
@pytest.mark.parametrize("options", [{}, {"max_error": 10}])
def test_a_head_with_one_output_stays_in_floats(left_in_floats, hardware, options):
    layers = nn.Linear(384, 1536), nn.AdaptiveAvgPool2d((1, 384)), nn.Linear(384, 1)
    assert left_in_floats(hardware, layers, (1, 64, 384), **options) == ["2"]


@pytest.mark.parametrize("hardware", [WITH_VNNI, WITHOUT_VNNI])
def test_a_small_model_still_gets_int8_layers(left_in_floats, hardware):
    assert not left_in_floats(hardware, (nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), (8, 32))


def test_a_depthwise_convolution_is_int8_only_after_another_layer(left_in_floats):
    def depthwise():
        return nn.Conv2d(64, 64, 3, padding=1, groups=64)

    layers = depthwise(), nn.Conv2d(64, 64, 1), nn.ReLU6(), depthwise()
    assert left_in_floats(WITH_VNNI, layers, (1, 64, 14, 14)) == ["0"]


@pytest.mark.parametrize(("hardware", "wide"), [(WITH_VNNI, []), (WITHOUT_VNNI, ["0"])])
def test_winograd_in_floats_beats_int8_without_vnni(left_in_floats, hardware, wide):
    assert left_in_floats(hardware, [nn.Conv2d(64, 64, 3, padding=1)], (1, 64, 28, 28)) == wide
