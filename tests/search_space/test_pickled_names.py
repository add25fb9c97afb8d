"""A pickled operator names its classes by their modules, so the names in earlier releases must still resolve."""

import io
import pickle

import pytest

import tilewright as tw
from tilewright.search_space.ir.program import Operand
from tilewright.search_space.specs import TensorSpec


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("operators.base", tw.Dynamic),
        ("operators.base", TensorSpec),
        ("operators.weight_formats", tw.WeightFormat),
        ("ir.program", Operand),
    ],
)
def test_a_stored_name_resolves(module, expected):
    unpickler = pickle.Unpickler(io.BytesIO())
    assert unpickler.find_class(f"tilewright.search_space.{module}", expected.__name__) is expected
