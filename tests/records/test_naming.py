"""Operators in words, in tables that fit."""

import pytest

import tilewright as tw
from tilewright.ops import registry
from tilewright.records import text
from tilewright.records.reports import naming
from tilewright.search import display
from tilewright.search.options import Result

GROUP = {"family": "group", "dtype": "float16", "digest": "abc123", "layouts": "021"}


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (
            tw.ops.linear(tw.Dynamic(1, 16), 1536, 384, bias=True, epilogue="gelu"),
            "linear 384→1536 + bias + GELU, 16 rows",
        ),
        (tw.ops.batch_matmul(6, 20, 16, 9, transpose_b=True), "matrix product 20×9 by 9×16, batch 6, B transposed"),
        (
            tw.ops.conv2d(1, 8, 14, 14, 8, 3, stride=2, groups=8, layout="nhwc"),
            "3×3 depthwise convolution 8→8, 14×14, stride 2×2",
        ),
    ],
)
def test_an_operator_in_words(op, words):
    assert naming.in_words(op.to_dict(), op.sizes[-1]) == words


def test_a_group_is_named_by_its_steps_and_its_shape_at_that_size():
    fields = {"text": "view,add,native_layer_norm", "inputs": "float16[8] float16[s0,s1,8]", "s0": [2], "s1": [16, 128]}
    assert naming.in_words(GROUP | fields, 256) == "add + layer norm, 2×128×8, float16"
    assert naming.step_in_words("aten.max_pool2d_with_indices.default") == "max pool 2d"


def test_every_family_has_words_and_an_unknown_operator_keeps_its_fields():
    assert naming._FAMILIES.keys() == registry.FAMILIES.keys()
    assert naming.in_words({"family": "fft", "n": 8}, 1) == "fft n=8"
    assert naming.in_words({**GROUP, "inputs": 3}, 1) == "group dtype=float16 inputs=3"


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_the_closing_tables_fit_the_terminal(record, capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    op = tw.ops.linear(8, 1536, 384, bias=True, epilogue="gelu+residual")
    best = record(operator=op.to_dict(), name="Model." + "層." * 40 + "query +17", log="disturbed: busy")
    skipped = {"aten.embedding.default": "a long reason " * 20 + "x" * 200}
    display.print_summary([Result(op, {8: best}, (best,), ())], stderr=False, skipped=skipped)
    out = capsys.readouterr().out
    assert max(map(text.width, out.splitlines())) <= columns
    assert {"384→1536", "residual,", "disturbed", "embedding"} <= set(out.split()) and "2.00×" not in out
    assert out.count("reason") == 20 and ("query +17" in out) == (columns >= 80)
