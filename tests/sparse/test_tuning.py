"""Sparse operators on the path from tuning to serving, and their files."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright.workloads import matrix_files


def test_a_similar_matrix_reuses_the_records_and_the_bundle(db, tmp_path, thinned):
    def op_of(a):
        return tw.ops.spmm(a.to_sparse_csr(), tw.Dynamic(1, 24), side="right", transpose=True, bias=True)

    tuned = op_of(thinned(64, 96, density=0.2))
    result = tw.tune(tuned, db, trials=3, progress=False)
    assert {record.status for record in result.records} == {"ok"}
    assert "a_keys" in tw.kernel_source(result.best, "definition")
    similar, bias = thinned(64, 96, density=0.3), torch.randn(64)
    assert op_of(similar) != tuned
    tw.export(op_of(similar), tmp_path / "kernels", db)
    for kernel in (tw.load(op_of(similar), db), tw.load(op_of(similar), bundle=tmp_path / "kernels")):
        layer = kernel.bind(a=similar.to_sparse(), bias=bias)
        for x in (torch.randn(96), torch.randn(0, 96), torch.randn(3, 11, 96)):
            assert_close(layer(x), x @ similar.T + bias)
    with pytest.raises(tw.NotTuned):
        tw.load(op_of(thinned(64, 96, density=0.01)), db)


def test_a_sum_with_a_dense_operand_is_no_neighbour_of_one_with_a_sparse_operand(thinned):
    a, b = thinned(8, 9).to_sparse(), thinned(8, 9)
    ops = [tw.ops.sparse_add(a, b), tw.ops.sparse_add(a, b.to_sparse())]
    for op, other in (ops, ops[::-1]):
        assert op.nearest(lambda other=other: [other.to_dict()]) == op


def test_the_summary_tells_structures_apart(thinned):
    def structure(dense):
        return tw.ops.spmv(dense.to_sparse()).structure

    assert structure(thinned(32, 32).repeat_interleave(4, 0)).block == 4
    assert structure(torch.ones(300, 300).triu(-3).tril(3)).band == 4
    assert structure(torch.eye(300).index_fill(0, torch.tensor(0), 1)).skew == 2
    plain = structure(thinned(300, 300))
    assert (plain.skew, plain.block, plain.band) == (0, 1, 0)


HEADER = "%%MatrixMarket matrix coordinate "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEADER + "real general\n% a remark\n2 2 2\n1 2 1.5\n1 2 1\n", [[0, 2.5], [0, 0]]),
        (HEADER + "integer symmetric\r\n2 2 2\r\n1 1 3\r\n2 1 4\r\n", [[3, 4], [4, 0]]),
        (HEADER + "pattern symmetric\n2 2 1\n2 1\n", [[0, 1], [1, 0]]),
        (HEADER + "complex hermitian\n2 2 1\n2 1 1 2\n", [[0, 1 - 2j], [1 + 2j, 0]]),
        (HEADER + "real general\n1 2 0\n", [[0, 0]]),
        (HEADER + "real general\n1 2 1\n1 2 5 ", [[0, 5]]),
        ("%%MatrixMarket matrix array real general\n2 1\n0\n7\n", [[0], [7]]),
    ],
)
def test_matrix_market(tmp_path, text, expected):
    (path := tmp_path / "a.mtx").write_bytes(text.encode())
    assert matrix_files.read(path).to_dense().tolist() == expected


def test_the_command_tunes_and_benches_a_file(cli, db, tmp_path, thinned):
    scipy.sparse.save_npz(path := tmp_path / "a.npz", scipy.sparse.csc_array(thinned(30, 40).numpy()))
    status, out, _ = cli("tune", "spmm", "--matrix", path, "--n", 8, "--db", db, "--trials", 1)
    assert status == 0
    assert "30×40" in out
    status, out, _ = cli("bench", "--db", db, "--rounds", 2, "--threads", torch.get_num_threads())
    assert status == 0
    assert "scipy" in out


def test_the_command_names_bad_files(cli, tmp_path):
    (tmp_path / "outside.mtx").write_text(HEADER + "real general\n2 2 1\n3 1 1\n")
    (tmp_path / "short.mtx").write_text(HEADER + "real general\n2 2 3\n1 1 1\n")
    np.savez(tmp_path / "outside.npz", format="csr", shape=(1, 2), data=[1.0], indices=[9], indptr=[0, 1])
    np.savez(tmp_path / "other.npz", x=[1])
    (tmp_path / "nul.mtx").write_text(HEADER + "real general\n2 2 1\n1 1 1\0\n")
    (tmp_path / "oblong.mtx").write_text("%%MatrixMarket matrix array real symmetric\n2 3\n" + "1\n" * 6)
    for name in ("outside.mtx", "short.mtx", "outside.npz", "other.npz", "nul.mtx", "oblong.mtx", "absent.mtx"):
        status, _, error = cli("tune", "spmv", "--matrix", tmp_path / name, "--db", tmp_path / "unused.db")
        assert status == 2
        assert name in error
    assert "--matrix: matrix is missing" in cli("tune", "spmm", "--n", 8)[2]
