"""This module makes synthetic sparse matrices for benchmarks and surveys, from torch's global generator."""

import torch


def pruned(rows, columns, zeros, block=1):
    """Return a matrix in which a random share `zeros` of the square blocks is zero."""
    kept = torch.rand(rows // block, columns // block) >= zeros
    return kept.repeat_interleave(block, 0).repeat_interleave(block, 1).float().to_sparse()


def from_coordinates(rows, columns, side):
    """Return the square matrix that has a 1 at each of these coordinates. Repeated ones add up."""
    values = torch.ones(len(rows))
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, (side, side)).coalesce()


def power_law(nodes, degree):
    """Return the adjacency matrix of a Chung-Lu graph with self-loops, whose degrees follow a power law of 2.3.

    The nodes are in random order.
    """
    weights = torch.arange(1, nodes + 1.0)[torch.randperm(nodes)] ** (-1 / 1.3)
    ends = torch.multinomial(weights, nodes * degree, replacement=True).view(2, -1)
    loops = torch.arange(nodes)
    return from_coordinates(torch.cat([*ends, loops]), torch.cat([*ends.flip(0), loops]), nodes)


def stencil(side, axes, corners):
    """Return the matrix that links each point of a grid to itself and its neighbours, diagonal ones if `corners`."""
    offsets = torch.cartesian_prod(*[torch.arange(-1, 2)] * axes)
    points = torch.cartesian_prod(*[torch.arange(side)] * axes)
    neighbours = points.unsqueeze(1) + (offsets if corners else offsets[offsets.abs().sum(1) <= 1])
    inside = ((neighbours >= 0) & (neighbours < side)).all(2)
    return from_coordinates(
        inside.nonzero()[:, 0], (neighbours[inside] * side ** torch.arange(axes).flip(0)).sum(1), side**axes
    )
