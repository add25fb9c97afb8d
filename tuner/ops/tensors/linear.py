"""This module has the linear layer's test cases, float64 reference and baseline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.reference import epilogues
from tilewright.ops.tensors.base import Case, Constants, DenseSide, Tensors, sizes_to_check
from tilewright.search_space.operators.linear import Linear

# The reference widens this many weights to float64 at a time.
_REFERENCE_BLOCK = 1 << 22


class LinearTensors(DenseSide):
    """The tensor side of `Linear`."""

    op: Linear

    def cases(self, size: int, generator: torch.Generator) -> tuple[Tensors, list[Case]]:
        """Return random constants and a case for each size to check. All cases are the first rows of the largest."""
        op, sizes = self.op, sizes_to_check(self.op, size)
        # The scale keeps the product near 1, where the activations bend.
        scales = {"weight": max(op.k, 1) ** -0.5}
        inputs = {
            spec.name: torch.randn(spec.shape_at(sizes[-1]), generator=generator)
            .mul_(scales.get(spec.name, 1))
            .to(getattr(torch, op.dtype))
            for spec in op.inputs
        }
        expected, tolerance = self.reference(**inputs)

        def first_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
            return tensor[:, :rows] if op.transpose_output else tensor[:rows]

        def case(rows: int) -> Case:
            variables = {"x": inputs["x"][:rows]}
            if "residual" in inputs:
                variables["residual"] = first_rows(inputs["residual"], rows)
            return Case(variables, first_rows(expected, rows), first_rows(tolerance, rows))

        return {spec.name: inputs[spec.name] for spec in op.constants}, [case(rows) for rows in sizes]

    def reference(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the result in float64, and each element's tolerance for inputs of mean zero."""
        op, x = self.op, x.double()
        products, norms = [], []
        for block in self._rows_of(weight).split(max(_REFERENCE_BLOCK // max(op.k, 1), 1)):
            products.append(x @ block.double().T)
            norms.append(block.double().norm(dim=1))
        value = torch.cat(products, dim=1).mul_(op.alpha)
        magnitude = torch.outer(x.norm(dim=1), torch.cat(norms)).mul_(abs(op.alpha))
        truncation_error = (
            magnitude * epilogues.truncation(op.k) if self.gpu and op.dtype != "float32" else magnitude.new_zeros(1, 1)
        )
        if bias is not None and op.beta != 0:
            value += op.beta * bias.double()
            magnitude += (op.beta * bias.double()).abs()
        if op.transpose_output:
            value, magnitude, truncation_error = value.T, magnitude.T, truncation_error.T
        if residual is not None:
            magnitude += residual.abs()
        expected = epilogues.finish(op.steps, value, residual)
        return expected, epilogues.tolerance(magnitude, expected, op.dtype).add_(truncation_error)

    def baseline(self) -> Callable[..., torch.Tensor]:
        """Return torch's linear layer with the epilogue. It uses `addmm` only where a bias has to meet scaling."""
        op = self.op
        scaled = op.alpha != 1 or op.beta != 1

        def run(
            x: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None = None,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            weight = self._rows_of(weight)
            if not scaled:
                value = F.linear(x, weight, bias)
            elif bias is None:
                value = F.linear(x, weight).mul_(op.alpha)
            else:
                value = torch.addmm(bias, x, weight.T, alpha=op.alpha, beta=op.beta)
            if op.transpose_output:
                value = value.T.contiguous()
            return epilogues.finish(op.steps, value, residual) if op.epilogue else value

        return run

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        if not self.op.plain or self.op.epilogue:
            return super().eager_calls(copies, variables)
        return [
            functools.partial(F.linear, variables["x"], constants["weight"], constants.get("bias"))
            for constants in map(self._on_device, copies)
        ]

    def _rows_of(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the weight with shape (n, k)."""
        return weight if self.op.weight_layout == "nk" else weight.T
