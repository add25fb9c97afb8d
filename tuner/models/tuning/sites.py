"""Finds the operators of a model that are tuned. `tune_model`, `tune-model` and `build` all come through here.

A model is served in two ways: by `tilewright.compile`, on the graphs of Dynamo's frames, and as a saved model, on
graphs that are captured ahead of time. The same passes make both, so most of their steps are the same. The rest differ
because Dynamo's graphs hand transformers' own cache in and out, end at graph breaks, and fold no weights.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from tilewright import torch_compat
from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.examples import Example
from tilewright.capture.model_state import ModelState
from tilewright.capture.tracing_lock import rare_collections
from tilewright.dynamo import compiled, twins
from tilewright.eager.calls import at_threads, copied, evaluating, target_of
from tilewright.eager.references import module_in
from tilewright.errors import Error, InputError
from tilewright.models.saving.captured_model import CapturedModel
from tilewright.models.saving.forward import Forward
from tilewright.models.saving.writer import EntryPointGroup
from tilewright.models.sources import hugging_face
from tilewright.models.tuning.profiling import Profiler, Site
from tilewright.models.tuning.repeated_blocks import ShortModel, shortened
from tilewright.models.tuning.requests import Request, Usage, usage_of


def find_sites(model: object, usage: Usage, threads: int, saved: CapturedModel | None = None) -> list[Site]:
    """Run the model in torch, and return its distinct operators, the slowest first.

    Args:
        saved: The model as it is about to be saved. Only its steps are then found. Otherwise they are those of
            `tilewright.compile`, and those that `save_model` would add if it can save the model.
    """
    with at_threads(threads), rare_collections():
        if saved is not None:
            sites = _saved_sites(saved, ShortModel(model), usage, [])
        else:
            # A user's function may look at the results, so it gets the whole model.
            short = ShortModel(model) if usage.example is None else shortened(model, usage.requests)
            sites = compiled_sites(short, usage.requests)
            sites += _further_sites(short, usage, sites)
    return sorted(sites, key=lambda site: -site.seconds)


def compiled_sites(short: ShortModel, requests: Sequence[Request]) -> list[Site]:
    """Return the sites of the graphs that Dynamo finds in these requests."""
    model: Any = short.model
    original = twins.original_of(torch_compat.uncompiled(model))
    module, profiler = module_in(original), Profiler(short)
    with evaluating(module):
        state = ModelState(module)
        # Writes to large weights can be watched only in eager. The traced calls then repeat them.
        for request in requests:
            with state.watching(), warnings.catch_warnings(action="ignore"):
                _make(request, original)
        with evaluating(module, state.modules), contextlib.ExitStack() as stack:
            stack.callback(state.restore)
            twin = stack.enter_context(compiled.redirected(model, profiler.backend))
            redirected = ModelState(module_in(model))
            for request in requests:
                for weight in (0, 1):  # the first run traces, and warms torch up
                    profiler.weight = weight
                    _make(request, twin)
                    redirected.restore()
    if not profiler.sites:
        raise InputError(f"the model cannot be tuned: {_why_no_site(profiler, module_in(twin))}")
    return list(profiler.sites.values())


def _make(request: Request, model: object) -> None:
    try:
        request(model)
    except (Error, torch_compat.BackendCompilerFailed):
        raise
    except Exception as error:
        raise InputError(f"the model fails on its example inputs: {error!r}"[:2000]) from error


def _why_no_site(profiler: Profiler, twin: Any) -> str:
    if not getattr(twin, "forward", twin).called:
        return (
            "run never called it, or only in the first of its three runs; "
            "if run calls only a submodule, tune and compile that one"
        )
    backend = profiler.backend
    for refusal in (*(graph.refusal for graph in backend.graphs), *(refusal.reason for refusal in backend.refusals)):
        if refusal:
            return refusal
    if any(step for graph in backend.graphs for step in graph.steps()):
        return "it is run three times, and computed nothing the last time"
    return "torch.compile captured no graph"


def _further_sites(short: ShortModel, usage: Usage, known: Sequence[Site]) -> list[Site]:
    """Return the operators that `save_model` needs beside the known ones. A model that it refuses needs none."""
    if target_of(short.model) != "cpu":
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            if usage.example is not None:
                saved = CapturedModel(short.model, *usage.example)
            elif hugging_face.is_sentence_model(short.model):
                from tilewright.models.sources.sentence_models import from_library  # it loads transformers

                texts = from_library(short.model)
                inputs = texts.example_inputs()
                short = shortened(texts.module, usage_of(texts.module, (), inputs, generate=False).requests)
                saved = CapturedModel(short.model, (), inputs)
            else:
                return []
            return [site for site in _saved_sites(saved, short, usage, known) if site.reason is None]
    except Exception:  # `save_model` would report it, and `tilewright.compile` can serve the model anyway
        return []


def _saved_sites(saved: CapturedModel, short: ShortModel, usage: Usage, known: Sequence[Site]) -> list[Site]:
    """Return the sites of a saved model's graphs, but for the steps that the known ones serve."""
    model, profiler = saved.example.model, Profiler(short, known)
    calls = [Example(model, *copied(call)).tensors for call in usage.calls] or [saved.example.resized({})]
    graphs = _graphs_to_save(Forward(saved))
    for tensors in calls:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        graph = next((graph for graph in graphs if saved.fits(shapes) and graph.holds_at(shapes)), None)
        if graph is not None:
            with evaluating(model):
                profiler.time(graph, tensors)
        elif not known:
            where = " and ".join(map(str, shapes))
            saved.require_eager(tensors, f"on inputs of shape {where}")
            raise InputError(f"the saved model would take no inputs of shape {where}, so it cannot be tuned for them")
    if usage.generates and saved.generation:
        with evaluating(model):
            for graph, typical in saved.generation.typical_calls(sorted({len(tensors[0]) for tensors in calls})):
                for inputs, weight in typical:
                    profiler.time(graph, inputs, weight)
            with contextlib.suppress(InputError):  # saving then leaves `generate` out, and says why
                graphs += _graphs_to_save(saved.generation)
    profiler.add_untimed(graphs, known)
    return list(profiler.sites.values())


def _graphs_to_save(group: EntryPointGroup) -> list[Captured]:
    """Return the graphs of these entry points, with one more for each call that saving needs and that none allows."""
    with contextlib.ExitStack() as stack:
        for entry_point in group.entry_points.values():  # saving decides for itself which graphs it keeps
            stack.callback(entry_point.graphs.__delitem__, slice(len(entry_point.graphs), None))
        for trial in group.trials():
            graphs = group.entry_points[trial.entry_point].graphs
            if trial.is_needed and not any(graph.holds_at(trial.shapes) for graph in graphs) and trial.runs_in_eager():
                graphs.append(trial.capture())
        return [graph for entry_point in group.entry_points.values() for graph in entry_point.graphs]
