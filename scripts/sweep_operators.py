"""Compare every operator that can be lowered with eager: on torch's OpInfo samples, and on special values.

    python scripts/sweep_operators.py sweep.jsonl                  # all of it; run it again to resume
    python scripts/sweep_operators.py sweep.jsonl --shard 0/4      # a quarter, for one of four processes
    python scripts/sweep_operators.py sweep.jsonl --only 'log.*' --dtypes float16
    python scripts/sweep_operators.py sweep.jsonl --once --seed 7  # one case of each operator, in a random dtype

A unit of work is one operator in one dtype, and is one line of the log. Every case is lowered and run in the
interpreter, and a share also in a generated kernel, with random knobs and instruction set. A case agrees, is refused
with a `tw.Error`, or is a fault. The faults are printed, and make the exit status 1.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import random
import re
import sys
import tempfile
import warnings
from pathlib import Path

import sweep_cases
import torch
from sweep_verdicts import mismatch, references

import tilewright as tw
from tilewright.ops import registry
from tilewright.ops.reference.interpreter import interpret
from tilewright.ops.tensors import programs
from tilewright.runtime import loader, toolchain
from tilewright.runtime.code import Code, Variant
from tilewright.runtime.kernel import kernel_for
from tilewright.schedules.cpu.codegen import compile_function
from tilewright.search_space.hardware import ISAS, detect
from tilewright.search_space.space import Workload

# An operator whose first cases all lack a lowering is given up.
_PATIENCE = 3


class Builder:
    """A builder compiles kernels into a folder."""

    def __init__(self, folder):
        self.paths = (Path(folder) / f"{number}.o" for number in itertools.count())
        self.launcher, self.hardware = loader.open_launcher(toolchain.launcher()), detect()

    def kernel(self, op, rng):
        """Build the operator with random knobs, for a random instruction set that this machine has."""
        isa = rng.choice([name for name, isa in ISAS.items() if isa.flags <= self.hardware.flags])
        space = registry.space_of(Workload(op, 1, dataclasses.replace(self.hardware, isa=isa, extensions=()), 1))
        knobs, code = space.sample(rng), next(self.paths)
        function = registry.schedule(space, knobs)
        compile_function(function, space.workload.hardware.vector, space.flags(knobs)).write_to_file(str(code))
        toolchain.link(code, code.with_suffix(".so"))
        variant = Variant(1, knobs, self.launcher.open_kernel(code.with_suffix(".so")), space.layouts(knobs))
        return kernel_for(Code(op, self.launcher, [variant]), 1)


def interpreted(program, *inputs):
    named = {x.name: tensor.resolve_conj().resolve_neg() for x, tensor in zip(program.inputs, inputs, strict=True)}
    results = interpret(program, named, {}, bounded=True)
    return [programs.as_output(output, {}, y.value) for output, y in zip(program.outputs, results, strict=True)]


def run_case(info, case, build):
    """Return the outcome of a case, and a list of its faults or of the reason why it was refused.

    `build` makes the operator's kernel. If it is None, only the interpreter runs.
    """
    if not sweep_cases.works(case.function, *case.inputs[0]):
        return "skipped", []
    try:
        op = tw.ops.from_function(case.function, case.inputs[0])
        taken = [inputs for inputs in case.inputs if sweep_cases.works(case.function, *inputs)]
        operators = [target for target, *_ in op.graph]
        expected = [(inputs, references(case.function, inputs, operators)) for inputs in taken]
        runs = {"interpreter": lambda *inputs: interpreted(op.program, *inputs)}
        runs |= {"kernel": build(op)} if build else {}
        faults = {}
        for (name, run), (number, (inputs, wanted)) in itertools.product(runs.items(), enumerate(expected)):
            for output_index, (ours, reference) in enumerate(zip(run(*inputs), wanted, strict=True)):
                if problem := mismatch(info, case, inputs, ours, reference):
                    faults.setdefault(output_index, f"{name}, inputs {number}, output {output_index}: {problem}")
    except tw.Error as error:
        return "refused", [str(error)]
    except Exception as error:
        return "fault", [f"raised {error!r}"]
    return ("fault", list(faults.values())) if faults else ("kernel" if build else "interpreter", [])


def is_lowered(case):
    try:
        tw.ops.from_function(case.function, case.inputs[0])
    except Exception as error:
        return "has no lowering" not in str(error)
    return True


def was_compared(counts):
    """Return whether any case that these outcomes count was compared with eager, and agreed."""
    return bool({"interpreter", "kernel"} & set(counts))


def run_unit(kind, info, dtype, options, builder):
    """Run the cases of one operator in one dtype, and return the counts of their outcomes, the faults and the
    refusals."""
    rng = random.Random(f"{options.seed} {kind} {info.full_name} {dtype}")
    cases = sweep_cases.samples(info, dtype)
    # Some operators with no lowering never return from special values.
    if kind == "special" and any(map(is_lowered, cases[:_PATIENCE])):
        cases = sweep_cases.special_cases(info, dtype)
    rng.shuffle(cases)
    counts, faults, refusals = collections.Counter(), [], []
    for case in cases[: options.cases]:
        build = (lambda op: builder.kernel(op, rng)) if rng.random() < options.kernels else None
        outcome, notes = run_case(info, case, build)
        counts[outcome] += 1
        faults += [f"{case.label}: {note}" for note in notes if outcome == "fault"]
        refusals += notes if outcome == "refused" else []
        if counts.total() == sum("has no lowering" in reason for reason in refusals) == _PATIENCE:
            break
        if options.once and was_compared(counts):
            break
    return {"counts": counts, "faults": faults, "refusals": sorted(set(refusals))}


def units(options):
    """Return this shard's units. Their order is random but seeded, so that any part of a sweep is a fair sample."""
    chosen = [info for name, info in sweep_cases.operators().items() if re.fullmatch(options.only, name)]
    selected = [
        (kind, info, dtype)
        for kind, info, dtype in itertools.product(options.kinds, chosen, options.dtypes)
        if dtype in sweep_cases.dtypes_of(info) and (kind == "samples" or sweep_cases.is_pointwise(info))
    ]
    random.Random(options.seed).shuffle(selected)
    if options.once:
        selected = one_dtype_each(selected)
    shard, shards = map(int, options.shard.split("/"))
    return selected[shard::shards]


def one_dtype_each(shuffled):
    """Keep each operator's first unit of each kind. Its float32 unit comes later, in case that one is refused."""
    first = {}
    for kind, info, dtype in shuffled:
        first.setdefault((kind, info.full_name), (kind, info, dtype))
    return [*first.values(), *(unit for unit in shuffled if unit[2] == "float32")]


def is_settled(entry):
    """Return whether an operator needs no other dtype under --once: it was compared, or it has no lowering."""
    return was_compared(entry["counts"]) or any("has no lowering" in reason for reason in entry.get("refusals", ()))


def read(log):
    """Return the last entry of each unit in the log.

    A unit is logged as a fault when it starts, so one that kills the process is reported and not run again.
    """
    lines = log.read_text().splitlines() if log.exists() else []
    return {entry["unit"]: entry for entry in map(json.loads, lines)}


def report(entries):
    """Print the faults and a summary, and tell whether there was any fault."""
    counts = sum((collections.Counter(entry["counts"]) for entry in entries), collections.Counter())
    lowered = {entry["unit"].split()[1] for entry in entries if was_compared(entry["counts"])}
    faults = [f"{entry['unit']} {fault}" for entry in entries for fault in entry["faults"]]
    known = {name for name, info in sweep_cases.operators().items() if sweep_cases.dtypes_of(info)}
    untried = known - {entry["unit"].split()[1] for entry in entries}
    summary = {"units": len(entries), "operators": len(lowered), "operators not tried": len(untried), **counts}
    print(*sorted(faults), json.dumps(summary), sep="\n")
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--only", default=".*", help="a regular expression for OpInfo's names")
    parser.add_argument("--dtypes", nargs="+", default=sweep_cases.DTYPES, choices=sweep_cases.DTYPES)
    parser.add_argument("--kinds", nargs="+", default=["samples", "special"], choices=["samples", "special"])
    parser.add_argument("--shard", default="0/1", help="I/N: every Nth unit, from the Ith")
    parser.add_argument("--cases", type=int, help="at most this many of each unit")
    parser.add_argument("--once", action="store_true", help="leave each operator once a case of it has been compared")
    parser.add_argument("--kernels", type=float, default=1, help="the share of cases that also run in a kernel")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    done, settled = read(options.log), set()
    with tempfile.TemporaryDirectory() as folder, options.log.open("a", buffering=1) as log:
        builder = Builder(folder)
        for kind, info, dtype in units(options):
            if (kind, info.full_name) in settled:
                continue
            if (unit := f"{kind} {info.full_name} {dtype}") not in done:
                print(json.dumps({"unit": unit, "counts": {}, "faults": ["ended the process"]}), file=log)
                done[unit] = {"unit": unit, **run_unit(kind, info, dtype, options, builder)}
                print(json.dumps(done[unit]), file=log)
            if options.once and is_settled(done[unit]):
                settled.add((kind, info.full_name))
    return report(list(read(options.log).values()))


if __name__ == "__main__":
    sys.exit(main())
