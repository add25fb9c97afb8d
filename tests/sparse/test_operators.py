"""Every layout in, the right layout out, and bad input."""

import pytest
import scipy.sparse
import torch
from torch import randn, tensor
from torch.testing import assert_close

import tilewright as tw

ops = tw.ops


def compressed(layout, block=None, index=torch.int64, dense_dim=None):
    def convert(dense):
        full = dense.to_sparse(layout=layout, blocksize=block, dense_dim=dense_dim)
        by_rows = layout in (torch.sparse_csr, torch.sparse_bsr)
        parts = (full.crow_indices(), full.col_indices()) if by_rows else (full.ccol_indices(), full.row_indices())
        return torch.sparse_compressed_tensor(*(p.to(index) for p in parts), full.values(), full.shape, layout=layout)

    return convert


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "hybrid coo": lambda dense: dense.to_sparse(dense.ndim - 1),
    "csr": compressed(torch.sparse_csr),
    "csr32": compressed(torch.sparse_csr, index=torch.int32),
    "csc": compressed(torch.sparse_csc, index=torch.int32),
    "bsr": compressed(torch.sparse_bsr, (2, 3)),
    "bsc": compressed(torch.sparse_bsc, (4, 2), torch.int32),
}
SQUARE = torch.eye(12).to_sparse()


def assert_sparse(result, expected, like):
    assert result.layout == like.layout
    assert result.dense_dim() == like.dense_dim()
    if result.is_sparse:
        torch.sparse_coo_tensor(
            result.indices(), result.values(), result.shape, is_coalesced=True, check_invariants=True
        )
    else:
        by_rows = result.layout in (torch.sparse_csr, torch.sparse_bsr)
        parts = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
        indices = [getattr(result, part)() for part in parts]
        assert indices[0].dtype == getattr(like, parts[0])().dtype
        torch.sparse_compressed_tensor(
            *indices, result.values(), result.shape, layout=like.layout, check_invariants=True
        )
    assert_close(result.to_dense(), expected)


@pytest.mark.parametrize("density", [0, 0.15])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_operator_takes_each_layout(kernel, thinned, layout, density):
    a, b, x, y = thinned(12, 12, density=density), thinned(12, 12), randn(12, 5), randn(5, 12)
    sa, sb, full = LAYOUTS[layout](a), LAYOUTS[layout](b), randn(12, 12)
    assert_close(kernel(ops.spmm(SQUARE, 5))(sa, x), a @ x)
    assert_close(kernel(ops.spmm(SQUARE, 5, side="right"))(sa, y), y @ a)
    assert_close(kernel(ops.spmv(SQUARE, transpose=True))(sa, x[:, 0]), a.T @ x[:, 0])
    assert_close(kernel(ops.sparse_add(SQUARE, full))(sa, full), a + full)
    assert_close(kernel(ops.sparse_sum(SQUARE))(sa), a.sum())
    assert_close(kernel(ops.sparse_sum(SQUARE, 0))(sa).to_dense(), a.sum(0))
    assert_sparse(kernel(ops.sddmm(SQUARE, 5))(sa, x, y), a * (x @ y), sa)
    assert_sparse(kernel(ops.sparse_multiply(SQUARE, full[0]))(sa, full[0]), a * full[0], sa)
    assert_sparse(kernel(ops.sparse_add(SQUARE, SQUARE))(sa, sb), a + b, sa)
    assert_sparse(kernel(ops.sparse_multiply(SQUARE, SQUARE))(sa, sb), a * b, sa)
    assert_sparse(kernel(ops.spgemm(SQUARE, SQUARE))(sa, sb), a @ b, sa)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch(kernel, thinned, layout):
    a, x, y = thinned(12, 6) * randn(2, 12, 6), randn(2, 6, 3), randn(2, 12, 3)
    sa, example = LAYOUTS[layout](a), torch.ones(2, 12, 6).to_sparse()
    assert_close(kernel(ops.spmm(example, 3))(sa, x), a @ x)
    assert_sparse(kernel(ops.sddmm(example, 3))(sa, y, x.mT), a * (y @ x.mT), sa)


def test_a_dense_axis_of_compressed_blocks(kernel, thinned):
    a, b = (thinned(4, 6, 1) * randn(3) for _ in range(2))
    sa, sb = map(compressed(torch.sparse_bsc, (2, 3), dense_dim=1), (a, b))
    assert_sparse(kernel(ops.sparse_add(sa, sb))(sa, sb), a + b, sa)


def test_duplicates_add_up_and_columns_need_no_order(kernel):
    run = kernel(ops.spmv(torch.ones(1, 3).to_sparse()))
    repeated = torch.sparse_csr_tensor(tensor([0, 5]), tensor([1] * 5), torch.arange(5.0), (1, 3))
    assert run(repeated, torch.ones(3)).tolist() == [10]
    unsorted = torch.sparse_csr_tensor(tensor([0, 3]), tensor([2, 0, 2]), tensor([1.0, 2, 4]), (1, 3))
    assert run(unsorted, tensor([1.0, 10, 100])).tolist() == [502]


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_an_empty_axis(kernel, shape):
    a = torch.zeros(shape).to_sparse_csr()
    assert_close(kernel(ops.spmm(a, 2))(a, randn(shape[1], 2)), torch.zeros(shape[0], 2))
    assert kernel(ops.sparse_sum(a))(a) == 0


def test_a_call_follows_changes_that_torch_does_not_count_and_a_bound_layer_does_not(kernel):
    columns, values, x = torch.arange(12), torch.ones(12), randn(12, 5)
    a, run = torch.sparse_csr_tensor(torch.arange(13), columns, values, (12, 12)), kernel(ops.spmm(SQUARE, 5))
    layer = run.bind(a=a)
    for array in (None, values.numpy(), columns.numpy()):
        if array is not None:
            array[0] = 7
        assert_close(run(a, x), a.to_dense() @ x)
    columns[0] = 1 << 40
    assert_close(layer(x), x)
    with pytest.raises(tw.InputError, match="a column index is 1099511627776"):
        run(a, x)


def test_results_share_nothing(kernel):
    layer, x = kernel(ops.sddmm(SQUARE, 5)).bind(s=SQUARE), torch.ones(12, 5)
    first = layer(x, x.T)
    first.indices().zero_(), first.values().zero_()
    assert_close(layer(x, x.T).to_dense(), 5 * torch.eye(12))


def test_scipy_and_numpy(kernel, thinned):
    a, x = thinned(12, 12).numpy(), randn(12, 5).numpy()
    assert_close(kernel(ops.spmm(SQUARE, 5))(scipy.sparse.csc_array(a), x), a @ x)


def csr(starts, columns, count, shape):
    return torch.sparse_csr_tensor(tensor(starts), tensor(columns), torch.ones(count), shape, check_invariants=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.spmv(csr([0, 1, 2, 3], [0, 0, 0], 3, (3, 0))), "a column index is 0"),
        (lambda: ops.spmv(csr([0, 1], [3], 1, (1, 3))), "a column index is 3, and must be at least 0 and below 3"),
        (lambda: ops.spmv(csr([0, 1], [-1], 1, (1, 3))), "a column index is -1"),
        (lambda: ops.spmv(csr([0, 2, 1, 2], [0, 1], 2, (3, 3))), "must rise from 0"),
        (lambda: ops.spmv(csr([0, 9], [0], 1, (1, 3))), "a compressed index is 9"),
        (lambda: ops.spmv(csr([0, 1], [0], 1, (5, 3))), r"must have shape \(6,\)"),
        (lambda: ops.spmv(csr([0, 2], [0, 1], 1, (1, 3))), r"values of shape \(1,\)"),
        (lambda: ops.spmv(torch.sparse_coo_tensor([[0], [5]], [1.0], (2, 2))), "an index on axis 1 is 5"),
        (lambda: ops.spmv(torch.eye(2)), "call its to_sparse"),
        (lambda: ops.spmv(torch.ones(3).to_sparse()), "needs a sparse matrix"),
        (lambda: ops.spmv(SQUARE.bool()), "dtype must be one of"),
        (lambda: ops.spmm(SQUARE, 2, side="top"), "side must be one of"),
        (lambda: ops.spmm(SQUARE.long(), 2, bias=True), "a bias or an epilogue needs"),
        (lambda: ops.spgemm(SQUARE, torch.eye(3).to_sparse()), "cannot be multiplied"),
        (lambda: ops.sparse_add(SQUARE, torch.ones(5)), "cannot be broadcast"),
        (lambda: ops.sparse_add(SQUARE, SQUARE.double()), "one dtype"),
        (lambda: ops.sparse_sum(SQUARE, 2), "dim must be from -2 to 1"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(tw.InputError, match=message):
        make()


def test_a_kernel_refuses_another_shape_or_dtype(kernel):
    run = kernel(ops.spmm(SQUARE, 5))
    for a, x, message in [
        (torch.eye(13).to_sparse(), randn(12, 5), "a must have shape"),
        (SQUARE.double(), randn(12, 5), "a must be float32"),
        (SQUARE, randn(11, 5), "x has shape"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            run(a, x)
