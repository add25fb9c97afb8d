"""The signatures of groups, and the reader of their stored keys."""

import pytest
from graphs import TracedModel
from torch import randn

from tilewright.graph.fake_tensors import hint
from tilewright.graph.lowering.operators import step_operator
from tilewright.graph.lowering.signatures import signature_of, sizes_at
from tilewright.migrations.group_keys import stored_group

STORED = {"digest": "0" * 16, "inputs": "float32[s0,4] float32[4]", "layouts": "(01)+ (0) > (01)", "s0": [2, 7]}


def group(x, weight=None):
    (step,) = TracedModel(lambda x, w: x[:, :4] * w, x, randn(4) if weight is None else weight).graph().steps
    return step


def test_a_stored_key_gives_back_the_signature_and_the_sizes():
    node = group(randn(3, 8))
    stored = stored_group(step_operator(node).at([(2,), (7,)]).to_dict())
    assert stored.signature == signature_of(node, any_batch=True, any_length=True) == stored_group(STORED).signature
    assert (stored.digest, stored.points) == (node.target.digest, ((2,), (7,)))


def test_a_signature_fits_other_batches_and_gaps_but_no_other_dtype_or_layout():
    signature = stored_group(STORED).signature
    assert list(map(hint, sizes_at(signature, group(randn(5, 12))))) == [5]
    assert sizes_at(signature, group(randn(5, 8), randn(4).double())) is None
    assert sizes_at(signature, group(randn(5, 8), randn(1))) is None


@pytest.mark.parametrize(
    "damage",
    [
        {"layouts": None},
        {"layouts": "(01)+ (0)"},
        {"layouts": "(00) (0) > (01)"},
        {"layouts": "(0) (0) > (01)"},
        {"layouts": "(01)? (0) > (01)"},
        {"inputs": "float32[s0,4]"},
        {"s0": 2},
        {"s0": []},
    ],
)
def test_a_damaged_key_serves_no_group(damage):
    assert stored_group(STORED | damage) is None
