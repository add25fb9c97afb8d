"""Runs a compiled model's plan directly, for a call that is like an earlier one.

In every call, Dynamo runs thousands of guards and collects hundreds of weights, and AOTAutograd wraps the graph in more
Python. The weights have by then pushed all of that out of the caches, so it can take a third of a small model's time.

A call through Dynamo leaves a shortcut if it ran one graph and nothing else, left the model's state as it was, and
returned only the graph's outputs. A later call takes the shortcut if everything that the guards read is unchanged: the
arguments' layouts, torch's settings, and the `WatchedState`. Any other call goes through Dynamo, which decides anew.
"""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright import torch_compat
from tilewright.dynamo import results
from tilewright.dynamo.plans import PreparedCall
from tilewright.dynamo.results import CONSTANT_TYPES, Builder
from tilewright.dynamo.served import ServedGraph
from tilewright.dynamo.watched_state import Unwatchable, WatchedState
from tilewright.torch_compat import frames
from tilewright.torch_compat.frames import FrameTrace

_MOST_SHORTCUTS = 1024
# Starting to watch a model's state costs as much as dozens of calls save. Each time that it comes to nothing, this many
# times as many calls pass before the next try.
_PATIENCE_GROWTH = 4
_CALLS_THAT_REPAY_A_WATCH = 100

MISSED = object()  # what `Shortcuts.call` returns if the call must go through Dynamo


class CompiledFunction(NamedTuple):
    """A result of `torch.compile`. `origins` are the function that it was made from, and the module that has it."""

    call: Callable[..., object]
    origins: Sequence[object]


class _Shortcut(NamedTuple):
    """The way from the arguments of one kind of call to its result.

    Attributes:
        inputs: The plan's inputs, with None for each of the call's tensors.
        positions: The index of each such None, with the index of its tensor among the call's.
    """

    has_same_settings: Callable[[], bool]
    has_same_layouts: Callable[..., bool]
    watch: _Watch
    state: WatchedState
    plan: PreparedCall
    inputs: list[object]
    positions: list[tuple[int, int]]
    build_result: Builder


@dataclass
class _Watch:
    """The state that one graph's guards read, or else how many of its calls must pass before that is watched again."""

    state: WatchedState | None = None
    calls_to_wait: int = 0
    patience: int = 1
    shortcuts_taken: int = 0

    def give_up(self) -> None:
        """Drop the state. Unless it has repaid its cost, wait longer than the last time before watching again."""
        if self.shortcuts_taken >= _CALLS_THAT_REPAY_A_WATCH:
            self.patience = 1
        self.shortcuts_taken = 0
        self.state, self.calls_to_wait = None, self.patience - 1
        self.patience *= _PATIENCE_GROWTH


class _GraphRun(NamedTuple):
    """A run of the graph of a whole frame, with its inputs and its outputs."""

    graph: ServedGraph
    trace: FrameTrace
    inputs: list[object]
    outputs: Sequence[object]


class _Observer(threading.local):
    """Holds the function that this thread's graphs report their runs to, if any."""

    report: Callable[[_GraphRun], None] | None = None


_observer = _Observer()


def reporting(graph: ServedGraph, trace: FrameTrace) -> Callable[[list[object]], Sequence[object]]:
    """Wrap the graph of a whole frame, so that a call which runs it can leave a shortcut."""

    def run(inputs: list[object]) -> Sequence[object]:
        outputs: Sequence[object] = graph(inputs)
        if _observer.report is not None:
            _observer.report(_GraphRun(graph, trace, inputs.copy(), list(outputs)))
        return outputs

    return torch_compat.boxed(run)


class Shortcuts:
    """The shortcuts of one compiled function. Any number of threads may use them."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Shortcut] = {}
        self._watches: dict[FrameTrace, _Watch] = {}

    def call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Return the result of the call, or `MISSED` if it has no shortcut that is still valid."""
        key, tensors = _key_and_tensors(args, kwargs)
        if (shortcut := self._by_key.get(key)) is None:
            return MISSED
        has_same_settings, has_same_layouts, watch, state, plan, inputs, positions, build_result = shortcut
        if _is_intercepted() or not (has_same_settings() and has_same_layouts(*tensors)):
            return MISSED
        if not (state.is_unchanged() and state.held_ids.isdisjoint(map(id, tensors))):
            return MISSED
        watch.shortcuts_taken += 1
        inputs = inputs.copy()
        for position, index in positions:
            inputs[position] = tensors[index]
        outputs = plan.run(inputs)
        return MISSED if outputs is None else build_result(outputs)

    def record(self, compiled: CompiledFunction, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Make the call through Dynamo and return its result. If possible, leave a shortcut for calls like it."""
        self._forget_changed_states()
        key, tensors = _key_and_tensors(args, kwargs)
        if key is None or torch.is_grad_enabled() or _is_intercepted():
            return compiled.call(*args, **kwargs)
        states_before = {trace: watch.state for trace, watch in list(self._watches.items())}
        has_same_settings, caller = frames.settings_check(), inspect.currentframe()
        runs: list[_GraphRun] = []

        def report(run: _GraphRun) -> None:
            assert caller is not None
            if self._is_whole_call(run, caller, compiled.origins, tensors):
                runs.append(run)

        outer, _observer.report = _observer.report, report
        try:
            result = compiled.call(*args, **kwargs)
        finally:
            _observer.report, caller = outer, None
        # The guards have passed on a state only if it was the same before and after the call.
        state = states_before.get(runs[0].trace) if runs else None
        if state is not None and state.is_unchanged() and has_same_settings():
            self._add(key, runs[0], state, tensors, result)
        return result

    def _is_whole_call(
        self, run: _GraphRun, caller: types.FrameType, origins: Sequence[object], tensors: Sequence[torch.Tensor]
    ) -> bool:
        """Tell whether the graph's frame is the one that `caller` called. If so, start to watch its state when due."""
        watch = self._watches.setdefault(run.trace, _Watch())
        if watch.calls_to_wait > 0:
            watch.calls_to_wait -= 1
            return False
        if (frame := frames.outermost_variables(run.trace, caller)) is None:
            watch.give_up()
            return False
        if watch.state is None:
            try:
                watch.state = WatchedState(run.trace, frame, origins, tensors)
            except Unwatchable:
                watch.give_up()
        return True

    def _forget_changed_states(self) -> None:
        """Drop each state that has changed, and its shortcuts, since they keep replaced weights alive."""
        for watch in list(self._watches.values()):
            if (state := watch.state) is not None and not state.is_unchanged():
                watch.give_up()
                self._by_key = {key: kept for key, kept in list(self._by_key.items()) if kept.state is not state}

    def _add(
        self, key: Hashable, run: _GraphRun, state: WatchedState, tensors: Sequence[torch.Tensor], result: object
    ) -> None:
        """Add the shortcut for a call that left the state unchanged, unless its inputs or its result rule that out."""
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        # A call that stores an argument changes nothing if it stored the same one before, but the next call would.
        if len(indices) < len(tensors) or not state.held_ids.isdisjoint(indices):
            return
        inputs, positions = run.inputs, []
        for position, item in enumerate(inputs):
            if id(item) in indices:
                if position in run.graph.weights:  # it was marked as static, and the next call may pass another
                    return
                positions.append((position, indices[id(item)]))
            elif type(item) not in CONSTANT_TYPES and id(item) not in state.tensor_ids:
                return
        try:
            build_result = results.builder_for(result, run.outputs)
        except results.UnknownResult:
            self._watches[run.trace].give_up()
            return
        if (plan := run.graph.prepared_call(inputs)) is None:
            return
        for position, _ in positions:
            inputs[position] = None
        inputs += plan.further_inputs
        if len(self._by_key) >= _MOST_SHORTCUTS:
            self._by_key.clear()
        checks = frames.settings_check(), frames.tensors_check(tensors)
        self._by_key[key] = _Shortcut(*checks, self._watches[run.trace], state, plan, inputs, positions, build_result)


def _key_and_tensors(args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Hashable, list[torch.Tensor]]:
    """Return what a call's shortcut is filed under, and its tensors. The key is None if an argument is neither a plain
    tensor nor a constant."""
    key: list[object] = [len(args), *kwargs]
    tensors = []
    for argument in (*args, *kwargs.values()):
        if type(argument) is torch.Tensor:
            tensors.append(argument)
            try:
                key += argument.shape, argument.storage_offset()
            except RuntimeError:  # a nested tensor has no shape
                return None, []
        elif type(argument) in CONSTANT_TYPES:
            key += type(argument), repr(argument)  # 0.0 equals -0.0
        else:
            return None, []
    return tuple(key), tensors


def _is_intercepted() -> bool:
    """Tell whether a mode of torch's would see the model's operators."""
    return bool(frames.function_mode_count() or torch_compat.dispatch_mode_count())
