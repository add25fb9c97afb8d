"""The suites that scripts/benchmark.py runs. Each has a table of benchmarks, and what measures their cases."""
