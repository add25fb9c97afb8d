"""Synthetic sparse matrices, for the benchmarks and the surveys. They are drawn from torch's global generator."""

import torch


def pruned(rows, columns, zeros, block=1):
    kept = torch.rand(rows // block, columns // block) >= zeros
    return kept.repeat_interleave(block, 0).repeat_interleave(block, 1).float().to_sparse()


def from_coordinates(rows, columns, side):
    ones = torch.ones(len(rows))
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), ones, (side, side)).coalesce()


def power_law(nodes, degree):
    """Chung and Lu's graph, with degrees of exponent 2.3 and the nodes in random order."""
    weights = torch.arange(1, nodes + 1.0)[torch.randperm(nodes)] ** (-1 / 1.3)
    ends = torch.multinomial(weights, nodes * degree, replacement=True).view(2, -1)
    loops = torch.arange(nodes)
    return from_coordinates(torch.cat([*ends, loops]), torch.cat([*ends.flip(0), loops]), nodes)


def stencil(side, axes, corners):
    offsets = torch.cartesian_prod(*[torch.arange(-1, 2)] * axes)
    points = torch.cartesian_prod(*[torch.arange(side)] * axes)
    neighbours = points.unsqueeze(1) + (offsets if corners else offsets[offsets.abs().sum(1) <= 1])
    inside = ((neighbours >= 0) & (neighbours < side)).all(2)
    return from_coordinates(
        inside.nonzero()[:, 0], (neighbours[inside] * side ** torch.arange(axes).flip(0)).sum(1), side**axes
    )
