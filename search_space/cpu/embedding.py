"""The space of a look-up in a low-bit weight. It takes a thousandth of a model's time, so it has one candidate."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.search_space.cpu.gemm.low_bit import shared_panels
from tilewright.search_space.layouts.base import Layouts
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload

_CYCLES_PER_CODE = 10


class EmbeddingSpace(Space):
    """The space of `QuantizedEmbedding`, which only fixes the weight's layout."""

    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, QuantizedEmbedding)
        self.op = op = workload.op
        self.panels = shared_panels(op.n, op.k, op.weight, workload.hardware)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [Knob("threads", lambda _: [1])]

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [Cost("loops", _CYCLES_PER_CODE * self.op.flops(self.workload.size), {})]

    def layouts(self, knobs: Knobs) -> Layouts:
        return {"weight": self.panels}
