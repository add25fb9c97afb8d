"""Runs Tilewright's benchmarks. Run nothing else on the machine meanwhile.

    python scripts/benchmark.py dense                       # every benchmark of a suite
    python scripts/benchmark.py dense:listed --only minilm  # one benchmark, and only the cases whose names match
    python scripts/benchmark.py dense --list                # the suite's benchmarks and their cases

A suite is a module in benchmarks/ with a table named BENCHMARKS. docs/benchmarks.md has the methods and the results.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks import runner

# A suite is imported only when it is chosen, since each needs other libraries.
SUITES = {
    "dense": "float32 linear layers beside torch, MKL, oneDNN, ONNX Runtime and Inductor",
    "low_bit": "low-bit linear layers beside ONNX Runtime and fbgemm",
    "functions": "fused functions, convolutions and attention beside torch, oneDNN and Inductor",
    "own_products": "products written in TE or torch beside the built-in operators",
    "sparse": "sparse operators and models beside torch and SciPy",
    "compiled": "tw.compile beside eager, Inductor and ONNX Runtime",
    "saved": "saved models beside eager, ONNX Runtime and OpenVINO",
    "language": "generating beside llama.cpp, on the same GGUF files",
    "calibration": "the perplexity of 4-bit weights, by each way of rounding",
    "sharing": "the rate of calls when processes share the machine",
    "tuning": "what short searches are worth, and MetaSchedule beside them",
    "records": "the database at a million records",
    "releases": "this tree beside another installation of Tilewright",
}


def parser():
    suites = "\n".join(f"  {name:14}{subject}" for name, subject in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"suites:\n{suites}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", metavar="SUITE[:BENCHMARK]")
    parser.add_argument("--list", action="store_true", help="list the benchmarks and their cases, and run nothing")
    parser.add_argument("--only", action="append", metavar="TEXT", help="run the cases whose names hold this text")
    parser.add_argument("--folder", type=Path, help="keeps records and models, so that a second run skips the tuning")
    parser.add_argument("--trials", type=int, help="for each operator, in place of the benchmark's own number")
    parser.add_argument("--time-limit", type=float, help="for each tuning, in place of the benchmark's own seconds")
    parser.add_argument("--ray", metavar="ADDRESS", help="the cluster for tuning:coordinator")
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of the other installation, for releases")
    return parser


def chosen_benchmarks(name):
    """Return the benchmarks that SUITE or SUITE:BENCHMARK names, by their full names."""
    suite, _, wanted = name.partition(":")
    if suite not in SUITES:
        parser().error(f"there is no suite {suite}; choose among {', '.join(SUITES)}")
    table = importlib.import_module(f"benchmarks.{suite}").BENCHMARKS
    if wanted and wanted not in table:
        parser().error(f"{suite} has no benchmark {wanted}; choose among {', '.join(table)}")
    return {f"{suite}:{key}": benchmark for key, benchmark in table.items() if wanted in ("", key)}


def main():
    options = parser().parse_args()
    benchmarks = {key: benchmark for name in options.names for key, benchmark in chosen_benchmarks(name).items()}
    benchmarks = {name: benchmark.narrowed(options.only) for name, benchmark in benchmarks.items()}
    if not any(benchmark.cases for benchmark in benchmarks.values()):
        parser().error("no case has such a name; --list shows them all")
    if options.list:
        for name, benchmark in benchmarks.items():
            print(f"{name}: {'; '.join(benchmark.cases)}")
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        runner.run(
            benchmarks, runner.Settings(folder, options.trials, options.time_limit, options.ray, options.against)
        )


if __name__ == "__main__":
    main()
