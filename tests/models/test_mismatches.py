"""When a model runs in torch though it was tuned: at another size or dtype, or by the verdict of its records."""

import dataclasses
import warnings

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.graph.layers import Convolution
from tilewright.records.store.store import Store


def network():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16)).eval()


def rewritten(source, target, **fields):
    with Store(source) as old, Store(target, write=True) as new:
        new.add(dataclasses.replace(record, **fields) for record in old.records())
    return target


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Records as if torch had lost every time."""
    folder = tmp_path_factory.mktemp("tuned")
    tw.tune_model(network(), randn(2, 3, 8, 8), db=folder / "real.db", trials=1, progress=False)
    return rewritten(folder / "real.db", folder / "tuning.db", baseline_seconds=1.0)


@pytest.fixture(scope="module")
def one_size(tmp_path_factory):
    """The same, with the convolution tuned for one size of image, as `tw.tune` of its operator may leave it."""
    folder = tmp_path_factory.mktemp("one_size")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Convolution, "tuned_at", lambda layer, _: layer.at(tw.Dynamic(2), 8, 8))
        tw.tune_model(network(), randn(2, 3, 8, 8), db=folder / "real.db", trials=1, progress=False)
    return rewritten(folder / "real.db", folder / "tuning.db", baseline_seconds=1.0)


def compiled(way, model, db):
    return tw.compile(model, db) if way == "compile" else torch.compile(model, backend="tilewright", options={"db": db})


@pytest.mark.parametrize("way", ["compile", "back end"])
def test_one_tuning_serves_every_size_of_image(tuned, way):
    fast = compiled(way, model := network(), tuned)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for shape in ((2, 3, 8, 8), (5, 3, 8, 8), (2, 3, 10, 12), (1, 3, 30, 9)):
            assert_close(fast(x := randn(shape)), model(x))
    assert not tw.explain(fast).fallback


@pytest.mark.parametrize("way", ["compile", "back end"])
def test_another_size_than_a_fixed_one_is_named_once(one_size, way):
    fast = compiled(way, model := network()[:2], one_size)
    with pytest.warns(match="tuned for height=8, width=8, and is called with height=10, width=12.*tune the model"):
        assert_close(fast(x := randn(2, 3, 10, 12)), model(x))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fast(x)


@pytest.mark.parametrize("change", ["bfloat16", "float64", "autocast"])
def test_another_dtype_is_named(tuned, change):
    fast, x = tw.compile(model := network(), tuned), randn(2, 3, 8, 8)
    fast(x)
    dtype = "bfloat16" if change == "autocast" else change
    if change != "autocast":
        model.to(getattr(torch, dtype))
        x = x.to(getattr(torch, dtype))
    with (
        torch.autocast("cpu", enabled=change == "autocast"),
        pytest.warns(match=f"no tuned kernel ran.* tuned for float32, and is called with {dtype}"),
    ):
        fast(x)


def test_losing_a_few_kernels_is_no_cause_for_a_warning(one_size):
    model = nn.Sequential(*network(), *(nn.Linear(16, 16) for _ in range(4))).eval()
    with warnings.catch_warnings(action="error", category=UserWarning):
        (fast := tw.compile(model, one_size))(randn(2, 3, 10, 12))
    assert len(tw.explain(fast).fallback) == 1


STEADY, NOISY = (1.98, 2.0, 2.02), (1.0, 2.0, 3.76)


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"samples": STEADY}, True),
        ({"samples": (1.8, 2.0, 2.4)}, True),
        ({"samples": NOISY}, False),
        ({"samples": (2.0,)}, False),
        ({"samples": (1.8, 2.0, 2.4), "baseline_seconds": 1.9}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_torch_is_faster_only_by_more_than_the_noise(tuned, db, tmp_path, fields, verdict):
    rewritten(tuned, db, **{"seconds": 2.0, **fields})
    fast = tw.compile(network(), db)
    for each in (fast, tw.compile(network(), bundle=tw.export(fast, tmp_path / "kernels"))):
        each(randn(2, 3, 8, 8))
        assert ["torch was faster" in entry.reason for entry in tw.explain(each).fallback] == [True] * 4 * verdict
