import itertools
import random

import pytest

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import Access, common_split, contiguous_axis, contiguous_bytes, stride
from tilewright.search_space.ir.expressions import index_atom, substitute, symbol, variable
from tilewright.search_space.ir.program import Operand, Program
from tilewright.search_space.ir.simplify import bounds, ranges_of, simplify, without_remainders
from tilewright.search_space.passes.plan import plan

P, Q = variable("p"), variable("q")


def reading(offset):
    return Access("x", offset, "float32", write=False)


def test_common_splits():
    assert common_split((12, 2), (2, 12)) == (2, 6, 2)
    assert common_split((24,), (4, 1, 6)) == (4, 6)
    assert common_split((3, 8), (8, 3)) is common_split((4,), (5,)) is None


def test_contiguous_axes_and_the_tilings_that_make_one():
    assert contiguous_axis(reading(P * 64 + Q), "pq") == ("q", 1)
    assert contiguous_axis(reading(P * 64 + Q * 2), "pq") is None
    assert contiguous_axis(reading((32 * P) // 2048), "pq") == ("p", 64)
    assert stride(P * symbol("n") + Q // 3, "p") == symbol("n") and stride(Q // 3, "q") is None


def test_axes_are_scored_by_the_bytes_that_they_move_contiguously():
    found = [reading(P * 10 + Q), reading(Q), Access("y", Q * 20 + P, "float16", write=True)]
    assert contiguous_bytes(found, {"p": 20, "q": 10}) == {"p": 2 * 200 * 2, "q": 200 * 4 + 10 * 4}


def test_a_group_is_put_on_axes_that_all_its_nodes_accept():
    x, rows, columns = (
        Operand.dense(name, shape, "float32") for name, shape in (("x", (72,)), ("a", (12,)), ("b", (6,)))
    )
    tall = tensors.compute((12, 6), lambda i, j: x.tensor[6 * i + j] + rows.tensor[i])
    wide = tensors.compute((6, 12), lambda i, j: x.tensor[12 * i + j] * columns.tensor[i])
    outputs = Operand.dense("y", (12, 6), "float32"), Operand.dense("z", (6, 12), "float32")
    (nest,) = plan(Program((x, rows, columns), outputs, (tall, wide)), 1).steps
    assert tuple(nest.axes.values()) == (6, 2, 6)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice([P, Q, P, Q, symbol("n"), rng.randint(-9, 9)])
    a = random_index(rng, depth - 1)
    b = random_index(rng, depth - 1)
    divisor = rng.choice([2, 3, 4, 6, 12, symbol("n")])
    options = [a + b, a - b, a * divisor + b, a * -2, index_atom("clamp", a, 0, divisor - 1), index_atom("least", a, b)]
    return rng.choice(
        [*options, index_atom("quotient", a, divisor), index_atom("remainder", a, divisor), index_atom("most", a, b)]
    )


@pytest.mark.parametrize("seed", range(300))
def test_simplifying_keeps_every_value_and_bounds_hold(seed):
    rng = random.Random(seed)
    axes = {name: rng.choice([1, 2, 4, 6, symbol("n"), 2 * symbol("n")]) for name in "pq"}
    index = random_index(rng, rng.randint(1, 3))
    simpler, ends = without_remainders(simplify(index, ranges_of(axes))), bounds(index, ranges_of(axes))
    for n in (1, 3):
        for p, q in itertools.product(*(range(substitute(extent, {"n": n})) for extent in axes.values())):
            value, same, limits = substitute((index, simpler, ends), {"n": n, "p": p, "q": q})
            assert value == same and (limits is None or limits[0] <= value <= limits[1])
