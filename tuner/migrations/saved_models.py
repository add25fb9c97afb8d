"""This module converts the descriptions of saved models of formats 1 and 2 to the current format, as they are read."""

from __future__ import annotations

from typing import Any

# Format 1 padded each constant in the file of weights to a multiple of this many bytes.
_BLOCK = 4096
# These were the inputs of `generate`'s steps in formats 1 and 2. The caches followed them, with the batch on axis 2.
_STEP_INPUTS = (("input_ids", "int64"), ("position_ids", "int64"), ("attention_mask", "bool"))


def upgraded(model: dict[str, object], version: int) -> Any:
    """Convert a saved model's description, as JSON data, from format `version` to the current format."""
    if version < 2:
        model = _from_format_1(model)
    if version < 3:
        model = _from_format_2(model)
    return model


def upgraded_cache(pickled: Any) -> Any:
    """Return the pickled data of a language model's cache in the current form.

    A release that saved format 1 pickled the cache's attributes. Its owner was the name of the weights and a dtype.
    """
    if "stores" not in pickled:
        return pickled
    stores, length = pickled["stores"], pickled["length"]
    weights, dtype = pickled["owner"].split()
    declarations = _caches([(len(store), *store.shape[3:]) for store in stores], dtype)
    return {
        "owner": (weights, None),
        "declarations": declarations,
        "tensors": dict(zip(declarations, stores, strict=True)),
        "capacity": stores[0].shape[1],
        "ids": pickled["ids"][:, :length],
        "mask": pickled["mask"][:, :length],
    }


def _from_format_1(model: dict[str, Any]) -> dict[str, Any]:
    """Convert to format 2. Format 1 has a checksum in each constant, and lists no tokenizer's files."""
    constants = {tuple(constant) for machine in model["machines"] for constant in machine["constants"]}
    pieces = [[start, start + size + -size % _BLOCK, checksum] for start, size, _, _, checksum in sorted(constants)]
    machines = [
        {"steps": [], **machine, "constants": [constant[:4] for constant in machine["constants"]]}
        for machine in model["machines"]
    ]
    return {
        "generation": "the release that saved it had none; save it again",
        **model,
        "machines": machines,
        "checksums": {"kind": "crc32 of sums", "pieces": pieces},
        "files": None,
        "labels": None,
        "task": None,
    }


def _from_format_2(model: dict[str, Any]) -> dict[str, Any]:
    """Convert to format 3, which has entry points and declared state.

    Format 2 has the "graphs" of one call, and the "steps" of `generate`, which take their caches by position. Its
    "generation" is either the settings or the reason why there are none.
    """
    old_generation, generation, omitted, state = model["generation"], None, {}, {}
    entry_points = {"forward": _entry_point(model["inputs"], [], None, None)}
    if isinstance(old_generation, str):
        omitted["generate"] = old_generation
    else:
        generation = {"context": old_generation["context"], "defaults": old_generation["defaults"]}
        state = _caches(old_generation["caches"], old_generation["dtype"])
        for name, tokens in (("step", 1), ("prefill", None)):
            shapes = [[None, tokens], [None, tokens], [None, None]]
            inputs = [(*named, shape, False) for named, shape in zip(_STEP_INPUTS, shapes, strict=True)]
            entry_points[name] = _entry_point(inputs, list(state), [0, 1], [2, 1])
    unchanged = ("name", "labels", "task", "launcher", "openmp", "weights", "checksums", "files")
    return {
        **{key: model[key] for key in unchanged},
        "source": _source(model["source"], generates=generation is not None),
        "signature": {
            "parameters": model["parameters"],
            "arguments": [[name, _structure(argument)] for name, argument in model["arguments"]],
            "optional": model["optional"],
        },
        "entry_points": entry_points,
        "state": state,
        "generation": generation,
        "omitted": omitted,
        "targets": [_target(machine, len(state)) for machine in model["machines"]],
    }


def _source(source: dict[str, object], generates: bool) -> dict[str, object]:
    """Gather the options of quantisation, which format 2 kept under the names of `build`'s options, into a recipe."""
    other_fields = dict(source)
    dtype, group_size, max_error = (other_fields.pop(key, None) for key in ("quantize", "group_size", "max_error"))
    embeddings = other_fields.pop("embeddings", "float") or "int8"
    if dtype is None:
        return other_fields
    recipe = {
        "weights": {"dtype": dtype, "group_size": group_size},
        "activations": source.get("activations"),
        "embeddings": {"dtype": embeddings, "group_size": group_size} if generates and embeddings != "float" else None,
        # `save_model` recorded no path, and named a dtype only for a calibrated model.
        "calibrated": "calibration" not in source or source["calibration"] is not None,
        "max_error": max_error,
    }
    return other_fields | {"recipe": recipe}


def _entry_point(
    inputs: list[Any], reads: list[str], new_positions: list[int] | None, all_positions: list[int] | None
) -> dict[str, Any]:
    """Describe an entry point whose inputs are given as lists of a name, a dtype, a shape and an `updated` flag."""
    return {
        "inputs": [dict(zip(("name", "dtype", "shape", "updated"), fields, strict=True)) for fields in inputs],
        "reads": reads,
        "writes": [],
        "new_positions": new_positions,
        "all_positions": all_positions,
    }


def _caches(kinds: list[tuple[int, ...]], dtype: str) -> dict[str, object]:
    """Declare the caches, given the slots, the heads and the depth of each."""
    return {
        f"cache_{heads}x{depth}": {
            "kind": "appended",
            "dtype": dtype,
            "shape": [slots, None, None, heads, depth],
            "batch_axis": 2,
            "length_axis": 1,
        }
        for slots, heads, depth in kinds
    }


def _target(machine: dict[str, Any], cache_count: int) -> dict[str, Any]:
    """Convert what format 2 kept for one kind of machine, with its graphs grouped by entry point."""
    graphs = {"forward": [_graph(graph, graph["ones"]) for graph in machine["graphs"]]}
    for graph in machine["steps"]:
        unit_axes = [_step_unit_axes(one_row, one_key, cache_count) for one_row, _, one_key in graph["ones"]]
        graphs.setdefault("step" if graph["single"] else "prefill", []).append(_graph(graph, unit_axes))
    return {key: machine[key] for key in ("hardware", "threads", "flags", "kernels", "constants")} | {"graphs": graphs}


def _graph(graph: dict[str, Any], unit_axes: list[Any]) -> dict[str, Any]:
    """Convert one graph. `unit_axes` lists, for each case that the graph serves, the input axes whose size is 1."""
    unchanged = {key: value for key, value in graph.items() if key not in ("ones", "single")}
    # An operator step's fourth item listed tensors to allocate for it, and was empty in every saved model.
    steps = [step if step[0] == "kernel" else [*step[:3], *step[4:]] for step in graph["plan"]["steps"]]
    plan = {**graph["plan"], "steps": steps}
    return unchanged | {"unit_axes": unit_axes, "plan": plan, "result": _structure(graph["result"])}


def _structure(pair: list[Any]) -> dict[str, Any]:
    """Convert the structure of an argument or a result, which was a pair of its kind and its content."""
    kind, content = pair
    if kind == "tensor":
        return {"kind": kind, "index": content}
    if kind == "value":
        return {"kind": kind, "value": content}
    if kind in ("tuple", "list"):
        return {"kind": kind, "parts": [_structure(part) for part in content]}
    return {"kind": kind, "keys": [key for key, _ in content], "parts": [_structure(part) for _, part in content]}


def _step_unit_axes(one_row: bool, one_key: bool, cache_count: int) -> list[list[int]]:
    """Return the (input, axis) pairs of size 1 in a step's case, which format 2 kept as flags.

    The axis of new tokens is never listed, since a single new token has an entry point of its own.
    """
    axes = [[2, 1]] if one_key else []
    if one_row:
        axes += [[0, 0], [1, 0], [2, 0], *([len(_STEP_INPUTS) + cache, 2] for cache in range(cache_count))]
    return sorted(axes)
