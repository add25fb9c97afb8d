"""Times a kernel, its peers and the probes of the machine's limits in one interleaved run, on the same inputs."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.benchmark import gpu_peers
from tilewright.benchmark.passes import over
from tilewright.benchmark.peers import PEERS
from tilewright.measure import limits, timing
from tilewright.measure.conditions import WEIGHTS, constant_bytes, is_cold
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.ops.reference.error_bounds import gap
from tilewright.ops.sparse.reader import is_sparse, read
from tilewright.records import text
from tilewright.records.record import describe
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.arguments import one_of
from tilewright.search_space.hardware import detect
from tilewright.search_space.operators.base import Operator, identifying
from tilewright.serving.loading import load
from tilewright.torch_compat import pytree

OURS = "tilewright"
PEER_NAMES = (*PEERS, *gpu_peers.NAMES)
# Each contestant runs this long untimed first, so that the last one's threads have stopped spinning.
_SETTLE_SECONDS = 0.012
_SAMPLE_SECONDS = 0.006


@dataclass(frozen=True)
class Comparison:
    """The measurements of one run.

    Attributes:
        samples: Each contestant's seconds for one layer, round by round.
        errors: Each contestant's largest difference from the reference.
        at_peak, at_bandwidth: The seconds that the layer's arithmetic, and reading its weights, would take at the
            limits that were measured in the same rounds. They are empty for a GPU.
    """

    samples: Mapping[str, Sequence[float]]
    errors: Mapping[str, float]
    at_peak: Sequence[float]
    at_bandwidth: Sequence[float]
    flops: int
    bytes: int
    cold: bool

    def speedup(self, peer: str) -> float:
        return timing.ratio(self.samples[peer], self.samples[OURS])

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.samples if name != OURS), key=self.speedup)

    def figures(self) -> dict[str, Any]:
        """Return the row that `tilewright bench` prints as JSON or CSV. Each peer has a column of its own."""
        ours, peer = self.samples[OURS], self.fastest_peer
        ratios = [theirs / mine for theirs, mine in zip(self.samples[peer], ours, strict=True)]
        low, _, high = statistics.quantiles(ratios)
        return {
            "weights": "cold" if self.cold else "warm",
            "seconds": statistics.median(ours),
            **{f"over_{name}": self.speedup(name) if name in self.samples else None for name in PEER_NAMES},
            "fastest_peer": peer,
            "speedup": self.speedup(peer),
            "speedup_low": low,
            "speedup_high": high,
            "peak_flops": self.flops / statistics.median(self.at_peak) if self.flops and self.at_peak else None,
            "share_of_peak": timing.ratio(self.at_peak, ours) if self.at_peak else None,
            "bandwidth": self.bytes / statistics.median(self.at_bandwidth)
            if self.bytes and self.at_bandwidth
            else None,
            "share_of_bandwidth": timing.ratio(self.at_bandwidth, ours) if self.cold and self.at_bandwidth else None,
            "error": self.errors[OURS],
            "peer_error": self.errors[peer],
        }


def _error(result: object, expected: torch.Tensor) -> float:
    """Return the largest difference between a contestant's first output and the reference."""
    first = torch.as_tensor(pytree.tree_leaves(result)[0])
    first = read(first, "a result").values if is_sparse(first) else first
    gaps = gap((torch.view_as_real(first) if first.is_complex() else first).cpu(), expected)
    return float(gaps.max()) if gaps.numel() else 0.0


def for_people(figures: Mapping[str, Any]) -> dict[str, str | None]:
    """Turn a row of exact figures into the shorter row of a table."""
    peak, bandwidth = figures["share_of_peak"], figures["share_of_bandwidth"]
    return {
        "name": figures["name"],
        "operator": describe(figures["operator"], figures["size"]),
        "weights": figures["weights"],
        "time": text.duration(figures["seconds"]),
        **{name: text.times(figures[f"over_{name}"]) for name in PEER_NAMES},
        "over the fastest (quartiles)": "{speedup:.2f}× ({speedup_low:.2f}-{speedup_high:.2f})".format(**figures),
        "of peak": None if peak is None else f"{peak:.0%} of {(figures['peak_flops'] or 0) / 1e9:.0f} Gop/s",
        "of bandwidth": bandwidth and f"{bandwidth:.0%} of {figures['bandwidth'] / 1e9:.0f} GB/s",
        "error (peer's)": "{error:.1e} ({peer_error:.1e})".format(**figures),
    }


def bench(
    named: Sequence[tuple[str | None, Operator]],
    db: Path,
    threads: int | None,
    peers: Sequence[str],
    weights: str,
    rounds: int,
    target: str = "cpu",
) -> Iterator[dict[str, Any]]:
    """Yield the figures of each operator at each of its sizes. torch is always among the peers."""
    peers = list(dict.fromkeys(["torch", *(one_of("a peer", peer, PEER_NAMES) for peer in peers)]))
    one_of("weights", weights, WEIGHTS)
    torch.set_num_threads(thread_count(threads))
    for name, kernel in [(name, load(op, db, target=target)) for name, op in named]:
        for size in kernel.op.sizes:
            figures = compare(
                kernel, size, peers, is_cold(kernel.op, size, weights, kernel.target == "cuda"), rounds
            ).figures()
            yield {"name": name, "operator": identifying(kernel.op.to_dict()), "size": size, **figures}


@torch.no_grad()
def compare(kernel: Kernel, size: int, peers: Sequence[str], cold: bool, rounds: int) -> Comparison:
    """Time the kernel, through its public call, beside the peers. All use torch's thread count."""
    op, hardware, side = kernel.op, detect(), registry.tensor_side(kernel.op)
    constants, variables, expected = side.showcase(size, torch.Generator().manual_seed(0))
    if kernel.target == "cuda":
        with gpu_peers.contestants(kernel, size, constants, variables, peers, cold) as (ours, others):
            contestants = {OURS: ours, **others}
            turns = timing.clocked_rounds([contestant.time for contestant in contestants.values()])
            samples = dict(zip(contestants, timing.by_call([next(turns) for _ in range(rounds)]), strict=True))
        errors = {name: _error(contestant.result, expected) for name, contestant in contestants.items()}
        return Comparison(samples, errors, (), (), op.flops(size), constant_bytes(op), cold)
    count = timing.cold_copies(constant_bytes(op), hardware) if cold else 1
    # The copies differ, or ONNX Runtime would keep only one. The last is the one with a reference.
    copies = [side.variant(constants, number) for number in reversed(range(count))]

    passes = {OURS: over([kernel.bind(**copy) for copy in copies], *variables.values())}
    passes |= {name: call for name in peers if name in PEERS and (call := PEERS[name](op, copies, variables))}
    errors = {name: _error(call(), expected) for name, call in passes.items()}
    arithmetic, reads = limits.probes(hardware, op.arithmetic)
    calls = [*passes.values(), arithmetic.call, *(probe.call for probe in reads if cold or probe is reads[0])]

    turns = timing.rounds(calls, _SAMPLE_SECONDS, _SETTLE_SECONDS)
    columns = list(zip(*(next(turns) for _ in range(rounds)), strict=True))
    peak, fetch = columns[len(passes)], min(columns[len(passes) + 1 :], key=statistics.median)
    return Comparison(
        samples={name: [seconds / count for seconds in column] for name, column in zip(passes, columns, strict=False)},
        errors=errors,
        at_peak=[seconds * op.flops(size) / arithmetic.amount for seconds in peak],
        at_bandwidth=[seconds * constant_bytes(op) / reads[0].amount for seconds in fetch],
        flops=op.flops(size),
        bytes=constant_bytes(op),
        cold=cold,
    )
