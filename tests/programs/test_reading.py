"""Whatever TE and TIR can say is used, known not to matter, or refused by name."""

import math

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from torch.testing import assert_close
from tvm import te, tirx
from tvm.script import tirx as T

import tilewright as tw
from tilewright.errors import TuningError
from tilewright.ops import registry
from tilewright.ops.reference.interpreter import interpret
from tilewright.schedules.reading import fields, nodes, te_blocks

A, B = te.placeholder((4, 4), name="A"), te.placeholder((4,), name="B")
LOWER = torch.ones(4, 4, dtype=torch.bool).tril()
product = te.comm_reducer(lambda total, x: total * x, lambda dtype: tirx.const(1, dtype))
from_five = te.comm_reducer(lambda total, x: te.exp(x) + total, lambda dtype: tirx.const(5, dtype))


def reduced(element, start=0):
    r = te.reduce_axis((start, 4), "r")
    return te.compute((4,), lambda i: element(i, r), "y")


def confirmed(op):
    """Compare the program with TVM's build of the original, as tuning does first."""
    registry.tensor_side(op).confirm(op.sizes[-1])
    return op


def masked_sum():
    return reduced(lambda i, r: te.sum(A[i, r], r, where=r <= i))


def sum_from_ten():
    return reduced(lambda i, r: te.sum(A[i, r], r, init=10.0))


def test_where_and_init_are_honoured_and_give_another_identity(kernel_of):
    plain = reduced(lambda i, r: te.sum(A[i, r], r))
    ops = [confirmed(tw.ops.from_te([A, y])) for y in (masked_sum(), sum_from_ten(), plain)]
    assert [kernel_of(op)(torch.ones(4, 4)).tolist() for op in ops] == [[1, 2, 3, 4], [14] * 4, [4] * 4]
    assert len({op.key for op in ops}) == 3
    assert ops[-1].key == tw.ops.from_tir(te.create_prim_func([A, plain])).key


def from_a_stage():
    doubled = te.compute((4,), lambda i: B[i] * 2)
    inner = reduced(lambda i, r: te.sum(A[i, r], r, where=r < i, init=doubled[i]))
    return te.compute((4,), lambda i: inner[i] + 1)


REDUCTIONS = {
    "max": (
        lambda: reduced(lambda i, r: te.max(A[i, r], r, where=r <= i)),
        lambda a, b: a.where(LOWER, -math.inf).amax(1),
    ),
    "min from an integer": (
        lambda: reduced(lambda i, r: te.min(A[i, r], r, where=A[i, r] > B[i], init=1)),
        lambda a, b: a.where(a > b[:, None], 1).amin(1).clamp(max=1),
    ),
    "product": (
        lambda: reduced(lambda i, r: product(A[i, r], r, where=r <= i, init=B[i])),
        lambda a, b: a.where(LOWER, 1).prod(1) * b,
    ),
    "a reducer's own first value and term": (
        lambda: reduced(lambda i, r: from_five(A[i, r], r, where=r <= i)),
        lambda a, b: a.exp().tril().sum(1) + 5,
    ),
    "where keeps a read inside": (
        lambda: reduced(lambda i, r: te.sum(B[i + r], r, where=i + r < 4)),
        lambda a, b: b.flip(0).cumsum(0).flip(0),
    ),
    "an axis from 1": (
        lambda: reduced(lambda i, r: te.sum(A[i, r] * r, r), start=1),
        lambda a, b: a @ torch.arange(4.0),
    ),
    "an empty axis": (lambda: reduced(lambda i, r: te.sum(A[i, r], r, init=B[i]), start=4), lambda a, b: b),
    "init from a stage": (from_a_stage, lambda a, b: a.tril(-1).sum(1) + 2 * b + 1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_part_of_a_reduction_is_used(kernel_of, name):
    torch.manual_seed(0)
    (make, expected), inputs = REDUCTIONS[name], (torch.randn(4, 4), torch.randn(4))
    assert_close(kernel_of(confirmed(tw.ops.from_te([A, B, make()])))(*inputs), expected(*inputs))


def test_a_term_that_where_leaves_out_may_be_a_nan(kernel_of):
    a = torch.ones(4, 4).where(LOWER, math.nan)
    assert kernel_of(tw.ops.from_te([A, masked_sum()]))(a).tolist() == [1, 2, 3, 4]


def test_a_term_that_where_leaves_out_may_divide_by_zero(kernel_of):
    x, r = te.placeholder((4,), "int32"), te.reduce_axis((0, 4))
    op = confirmed(tw.ops.from_te([x, te.compute((1,), lambda _: te.sum(12 // x[r], r, where=x[r] != 0))]))
    assert kernel_of(op)(torch.tensor([1, 0, 2, 3], dtype=torch.int32)).tolist() == [22]


def test_a_users_schedule_keeps_where_and_init(db):
    def schedule(sch, width):
        sch.split(sch.get_loops(sch.get_sblock("y"))[1], [None, width])

    y = reduced(lambda i, r: te.sum(A[i, r], r, where=r <= i, init=10.0))
    op = tw.ops.from_te([A, y], knobs={"width": list(2 ** np.arange(4))}, schedule=schedule)
    assert {record.status for record in tw.tune(op, db, trials=1, progress=False).records} == {"ok"}
    assert tw.load(op, db)(torch.ones(4, 4)).tolist() == [11, 12, 13, 14]


@pytest.mark.parametrize("make", [masked_sum, sum_from_ten])
@pytest.mark.parametrize("options", [{}, {"schedule": lambda sch: None}], ids=["derived", "own"])
def test_the_check_notices_what_reading_loses(monkeypatch, make, options):
    monkeypatch.setattr(te_blocks, "_plain_reduction", lambda name, reduction: reduction)
    with pytest.raises(TuningError, match="does not mean what it was made from"):
        confirmed(tw.ops.from_te([A, make()], **options))


def test_floats_are_not_simplified_as_real_numbers(kernel_of):
    elements = (
        lambda i: (B[i] + 12582912.0) - 12582912.0,
        lambda i: tirx.Select(tirx.EQ(B(i), B(i)), B[i], 7.0),
        lambda i: tirx.Select(tirx.NE(B(i), B(i)), 7.0, B[i]),
        lambda i: tirx.Not(B[i] < 1.0),
        lambda i: tirx.Or(B[i] < 1.0, B[i] >= 1.0),
    )
    op = confirmed(tw.ops.from_te([B, *(te.compute((4,), element) for element in elements)]))
    b = torch.tensor([0.4, 1.7, math.nan, -2.2])
    expected = b.round(), b.nan_to_num(7), b.nan_to_num(7), ~(b < 1), ~b.isnan()
    assert_close(kernel_of(op)(b), expected, equal_nan=True)
    assert_close(tuple(op.origin.run(b)), expected, equal_nan=True)


def test_each_kind_of_division_keeps_its_meaning(kernel_of):
    x, y = (te.placeholder((4,), "int32") for _ in range(2))
    kinds = tirx.floordiv, tirx.floormod, tirx.truncdiv, tirx.truncmod
    outputs = te.compute((4,), lambda i: [kind(x[i], y[i]) for kind in kinds])
    a, b = torch.tensor([7, -7, 7, -7], dtype=torch.int32), torch.tensor([2, 2, -2, -2], dtype=torch.int32)
    expected = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)
    assert_close(kernel_of(confirmed(tw.ops.from_te([x, y, *outputs])))(a, b), expected)


def test_tags_and_hints_change_nothing():
    hinted = te.compute((4,), lambda i: B[i] + 1, tag="elemwise", attrs={"schedule_rule": "None"})
    assert tw.ops.from_te([B, hinted]).key == tw.ops.from_te([B, te.compute((4,), lambda i: B[i] + 1)]).key


def test_an_extern_stage_after_a_masked_one(kernel_of):
    def doubled(inputs, outputs):
        i = tirx.Var("i", "int32")
        store = tirx.BufferStore(outputs[0], tirx.BufferLoad(inputs[0], [i]) * 2, [i])
        return tirx.For(i, 0, 4, tirx.ForKind.PARALLEL, store)

    op = confirmed(tw.ops.from_te([A, te.extern((4,), [masked_sum()], doubled)]))
    assert kernel_of(op)(torch.ones(4, 4)).tolist() == [2, 4, 6, 8]


def tiled_stages(rows):
    """A blur that a product reads, and the schedule's loops of that product."""
    x, w, k = te.placeholder((rows, 26)), te.placeholder((24, 20)), te.reduce_axis((0, 24))
    blurred = te.compute((rows, 24), lambda i, j: x[i, j] + x[i, j + 2], "blurred")
    y = te.compute((rows, 20), lambda i, j: te.sum(blurred[i, k] * w[k, j], k), "y")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, w, y]))
    return sch, sch.get_sblock("y"), sch.get_loops(sch.get_sblock("y"))


def split_and_reordered(sch, y, i, j, k):
    (io, ii), (jo, ji), (ko, ki) = (sch.split(loop, [None, 7]) for loop in (i, j, k))
    sch.reorder(io, jo, ko, ii, ki, ji)
    sch.parallel(sch.fuse(io, jo))


def staged_and_decomposed(sch, y, i, j, k):
    jo, _ = sch.split(j, [None, 4])
    sch.compute_at(sch.get_sblock("blurred"), jo)
    sch.reverse_compute_at(sch.cache_write(y, 0, "local"), jo)
    sch.decompose_reduction(y, k)


def factored(sch, y, i, j, k):
    sch.rfactor(sch.split(k, [None, 4])[1], 0)


@pytest.mark.parametrize("rows", [12, te.var("n")], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("schedule", [split_and_reordered, staged_and_decomposed, factored])
def test_scheduled_tir_is_read_as_it_computes(schedule, rows):
    torch.manual_seed(0)
    sch, y, loops = tiled_stages(rows)
    schedule(sch, y, *loops)
    op = tw.ops.from_tir(sch.mod, dynamic={} if isinstance(rows, int) else {"n": tw.Dynamic(12)})
    x, w = torch.randn(12, 26), torch.randn(24, 20)
    (result,) = interpret(op.program, {"x0": x, "x1": w}, {"s0": 12}, bounded=False)
    assert_close(result.value, (x[:, :24] + x[:, 2:]) @ w)


def tir(body):
    """A function of x and y, from the lines of its body with semicolons between them."""
    lines = "".join(f"    {line}\n" for line in body.split(";"))
    head = '@T.prim_func(s_tir=True)\ndef main(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):\n'
    return tvm.script.from_source(head + lines, extra_vars={"T": T})


def block(loops, axes, store):
    return f'for {loops}:; with T.sblock("y"):;  {axes};  {store}'


COPY = "for i in range(8):; y[i] = x[i]"
SUM = "with T.init():;   y[v] = 0.0;  y[v] = y[v] + x[r]"
REFUSED = {
    "half of a block": (block("i in range(4)", "v = T.axis.S(8, i)", "y[v] = x[v]"), "each point"),
    "every other point": (block("i in range(4)", "v = T.axis.S(8, 2 * i)", "y[v] = x[v]"), "each point"),
    "half of a sum": (block("i, k in T.grid(8, 4)", "v = T.axis.S(8, i);  r = T.axis.R(8, k)", SUM), "each point"),
    "terms twice": (block("i, k, j in T.grid(8, 8, 2)", "v = T.axis.S(8, i);  r = T.axis.R(8, k)", SUM), "each point"),
    "init last": (block("i, k in T.grid(8, 8)", "v = T.axis.S(8, i);  r = T.axis.R(8, 7 - k)", SUM), "first point"),
    "a running sum of blocks": (
        't = T.sblock_alloc_buffer((1,), "float32");t[0] = 0.0;'
        + block("i in range(8)", "r = T.axis.R(8, i)", "t[0] = t[0] + x[r]")
        + '; with T.sblock("copy"):;  v = T.axis.S(8, i);  y[v] = t[0]',
        "a scan",
    ),
    "match_buffers": (
        block("i in range(8)", "v = T.axis.S(8, i);  one = T.match_buffer(y[v], ())", "one[()] = x[v]"),
        "`match_buffers`",
    ),
    "a start": ("for i in range(1, 9):; y[i] = x[0]", "must cover y"),
    "a step": ("for i in range(0, 8, 2):; y[i] = x[i]", "`step`"),
    "threads": ('for i in T.thread_binding(8, thread="threadIdx.x"):; y[i] = x[i]', "bind no loop to threads"),
    "an alias": (
        f'z = T.decl_buffer((8,), "float32", data=y.data);{COPY};for i in range(8):; z[i] = 0.0',
        "DeclBuffer",
    ),
    "a stale binding": (f"{COPY};for i in range(8):; t: T.let = y[i]; y[i] = 0.0; y[i] = t", "t is used after a store"),
    "lanes": ("y[T.ramp(0, 1, 8)] = x[T.ramp(0, 1, 8)]", "lanes|Ramp"),
    "if": ("for i in range(8):; if i < 3:;  y[i] = x[i]", "IfThenElse"),
    "assert": (f'assert x[0] > 0.0, "positive";{COPY}', "AssertStmt"),
    "an attribute": (f'T.attr(0, "pragma_unroll", 1);{COPY}', "AttrStmt"),
    "a call": (f'T.call_extern("int32", "clear", y.data);{COPY}', "only stores"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_tir_that_would_be_misread_is_refused_by_name(name):
    body, message = REFUSED[name]
    function = tir(body)
    with pytest.raises(tw.InputError, match=message):
        tw.ops.from_tir(function)


def test_a_buffer_that_is_not_plain_is_refused_by_name():
    def filled(**options):
        y, i, j = tirx.decl_buffer((4, 4), "float32", **options), tirx.Var("i", "int32"), tirx.Var("j", "int32")
        row = tirx.For(j, 0, 4, tirx.ForKind.SERIAL, tirx.BufferStore(y, tirx.const(1.0), [i, j]))
        return tw.ops.from_tir(tirx.PrimFunc([y], tirx.For(i, 0, 4, tirx.ForKind.SERIAL, row)))

    assert filled().key == filled(layout=None, scope="local", data_alignment=16, offset_factor=4).key
    for field, value in {"strides": (8, 1), "elem_offset": 4, "layout": T.TileLayout(T.S[(4, 4) : (1, 4)])}.items():
        with pytest.raises(tw.InputError, match=f"`{field}`"):
            filled(**{field: value})


def test_te_that_would_be_misread_is_refused_by_name():
    r, flags = te.reduce_axis((0, 4)), te.placeholder((4,), "bool")
    pair = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *dtypes: [tirx.const(0, t) for t in dtypes])
    difference = te.comm_reducer(lambda total, x: total - x, lambda dtype: tirx.const(0, dtype))
    for tensors, message in (
        ([B, *te.compute((1,), lambda _: pair((B[r], B[r] * 2), r))], "several values"),
        ([B, te.compute((4,), lambda i: difference(B[r], r, where=r < i))], "not a sum, product, max or min"),
        ([masked_sum()], "A is read, but is not among"),
        ([flags, te.compute((1,), lambda _: te.sum(flags[r], r))], "sum of booleans"),
        ([B, te.compute((2,), lambda i: te.sum(B[k := te.reduce_axis((i, i + 2))], k))], "depends on a loop"),
    ):
        with pytest.raises(tw.InputError, match=message):
            tw.ops.from_te(tensors)


NAMESPACES = ("ir", "prim", "te", "tirx", "s_tir")


def subclasses(kind):
    return [found for child in kind.__subclasses__() for found in (child, *subclasses(child))]


def test_the_table_has_exactly_the_fields_of_this_tvm():
    registered = (kind for kind in subclasses(tvm_ffi.Object) if hasattr(kind, "__tvm_ffi_type_info__"))
    keys = {kind.__tvm_ffi_type_info__.type_key: kind for kind in registered}
    classes = {key.partition(".")[2]: kind for key, kind in keys.items() if key.partition(".")[0] in NAMESPACES}
    actual = {name: sorted(set(nodes.field_names(classes[name]))) for name in fields.FIELDS}
    assert actual == {name: sorted(rules) for name, rules in fields.FIELDS.items()}


def test_a_field_that_the_table_lacks_is_refused(monkeypatch):
    known = {name: rule for name, rule in fields.FIELDS["Reduce"].items() if name != "condition"}
    monkeypatch.setitem(fields.FIELDS, "Reduce", known)
    with pytest.raises(tw.InputError, match="Reduce has a field `condition`"):
        tw.ops.from_te([A, masked_sum()])


def test_knobs_may_be_any_integers_or_texts_in_order():
    def with_values(values):
        return tw.ops.from_te([A, masked_sum()], knobs={"u": values}, schedule=lambda sch, u: None)

    powers = 2 ** np.arange(4)
    assert {with_values(values).key for values in ([1, 2, 4, 8], list(powers), powers, torch.tensor(powers))} == {
        with_values((1, 2, 4, 8)).key
    }
    assert with_values(np.array(["a", "b"])).to_dict()["knobs"] == {"u": ["a", "b"]}
    for values in ([], [1.0], [True], list(powers > 2), [1, "a"], [-1], "ab", {1, 2}, 4, np.array(4), [[1]]):
        with pytest.raises(tw.InputError, match="must list texts, or integers"):
            with_values(values)
