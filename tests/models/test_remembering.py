"""`tune_model` stores the model's profile."""

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.models.tuning import profiles
from tilewright.records import Database, limits
from tilewright.records.profile import Profile, ProfileStep
from tilewright.records.record import now
from tilewright.records.store.store import Store


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))

    def forward(self, x):
        return torch.fft.fft(self.layers(x))


def test_a_tuned_model_is_remembered_with_its_calls_at_each_size(db):
    tw.tune_model(Network().eval(), torch.randn(4, 16), db=db, batch=tw.Dynamic(4, 32), trials=1, progress=False)
    with Store(db) as store:
        (profile,) = store.profiles()
    profiles.add_timings(db, profile, 2, 1)
    with Database(db) as database:
        (model,) = database.models("Network")
    layers = ("layers.0", "layers.1", "layers.2")
    assert {(part.key.size, part.calls, part.modules) for part in model.parts if part.record} == {
        (4, 3, layers),
        (32, 3, layers),
    }
    (fft,) = (part for part in model.parts if "fft" in part.description)
    assert (fft.calls, fft.key) == (2, None) and fft.seconds > 0 and "no kernel" in fft.reason
    assert sum(part.share for part in model.parts) == pytest.approx(1)
    assert (model.eager_seconds, model.tuned_seconds) == (2, 1)


def test_a_models_name():
    model = Network()
    for path, name in (("", "Network"), ("org/bert", "org/bert"), ("caf\udce9", r"caf\udce9")):
        model.name_or_path = path
        assert (profiles.name_of(model), profiles.name_of(model, "mine")) == (name, "mine")


def test_a_huge_model_keeps_its_calls_and_loses_some_module_names():
    step = ProfileStep(operator="sort", calls=10**5, seconds=1.0, modules=tuple(f"experts.{n}" for n in range(10**5)))
    kept = profiles._within_limit(Profile(name="m", hardware="h", threads=1, created=now(), steps=(step,)))
    assert len(kept.json) < limits.PROFILE_BYTES
    assert (kept.steps[0].calls, kept.steps[0].modules[0]) == (10**5, "experts.0")
