"""Measures how serving processes share a machine: their total rate at default settings, over that at one thread each.

    python scripts/benchmark_sharing.py saved FOLDER       # an encoder, at 1×16 tokens
    python scripts/benchmark_sharing.py generate FOLDER    # a language model, 16 tokens a call
    python scripts/benchmark_sharing.py kernel DATABASE    # tw.ops.linear(16, 384, 384), bound
    python scripts/benchmark_sharing.py compiled DATABASE  # MiniLM under tw.compile, at 1×16 tokens

The database must have been tuned for that. A busy neighbour's progress counts towards the total, in CPUs.
"""

import argparse
import multiprocessing
import os
import threading
import time

import numpy as np

import tilewright as tw

CPUS = len(os.sched_getaffinity(0))
THREAD_COUNTS = (1, CPUS, 4 * CPUS)
# A name, and the numbers of serving processes, of threads that call in each, of threads for a call, and of busy ones.
SITUATIONS = [
    ("alone", 1, 1, CPUS, 0),
    ("2 processes", 2, 1, CPUS, 0),
    ("3 processes", 3, 1, CPUS, 0),
    ("4 processes", 4, 1, CPUS, 0),
    ("beside a busy one", 1, 1, CPUS, 1),
    ("4 threads for each CPU", 1, 1, 4 * CPUS, 0),
    ("4 calling threads", 1, 4, CPUS, 0),
]
TOKENS = {"input_ids": np.arange(1000, 1016)[None], "attention_mask": np.ones((1, 16), np.int64)}


def saved_calls(kind, folder):
    """Return a function from a thread count to a call."""
    models = {threads: tw.load_model(folder, threads=threads) for threads in THREAD_COUNTS}
    if kind == "generate":
        return lambda threads: lambda: models[threads].generate(**TOKENS, min_new_tokens=16, max_new_tokens=16)
    return lambda threads: lambda: models[threads](**TOKENS)


def torch_calls(kind, db):
    import torch

    if kind == "kernel":
        function = tw.load(tw.ops.linear(16, 384, 384), db).bind(weight=torch.randn(384, 384))
        inputs = [torch.randn(16, 384)]
    else:
        import transformers

        function = tw.compile(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), db)
        inputs = list(map(torch.from_numpy, TOKENS.values()))

    def call_on(threads):
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        return lambda: function(*inputs)

    return call_on


def serve(kind, path, connection):
    """Answer each order with the number of calls that were made in its time."""
    call_on = (saved_calls if kind in ("saved", "generate") else torch_calls)(kind, path)
    for threads in THREAD_COUNTS:
        call_on(threads)()
    connection.send(0)

    def count_calls(threads, end, counts):
        call, count = call_on(threads), 0
        while time.time() < end:
            call()
            count += 1
        counts.append(count)

    while True:
        (callers, threads, end), counts = connection.recv(), []
        others = [threading.Thread(target=count_calls, args=(threads, end, counts)) for _ in range(callers - 1)]
        for thread in others:
            thread.start()
        count_calls(threads, end, counts)
        for thread in others:
            thread.join()
        connection.send(sum(counts))


def spin(connection):
    """Answer each order with the CPU time that it got."""
    while True:
        end, start = connection.recv(), time.process_time()
        while time.time() < end:
            pass
        connection.send(time.process_time() - start)


def started(target, *arguments):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=target, args=(*arguments, theirs), daemon=True).start()
    return ours


def measure(servers, spinners, callers, threads, seconds):
    """Return the servers' calls a second, and the CPUs that the spinners got."""
    end = time.time() + seconds
    for server in servers:
        server.send((callers, threads, end))
    for spinner in spinners:
        spinner.send(end)
    return sum(each.recv() for each in servers) / seconds, sum(each.recv() for each in spinners) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["saved", "generate", "kernel", "compiled"])
    parser.add_argument("path")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    options = parser.parse_args()
    servers, spinner = [started(serve, options.kind, options.path) for _ in range(4)], started(spin)
    for server in servers:
        server.recv()
    print(f"{'situation':24}{'calls/s':>10}{'1 thread':>10}{'ratio':>8}")
    for name, processes, callers, threads, busy in SITUATIONS:
        # Each measurement starts with whole teams, as after a quiet spell.
        for server in servers[:processes]:
            measure([server], [], 1, CPUS, 0.3)
        rate, spun = measure(servers[:processes], [spinner] * busy, callers, threads, options.seconds)
        single_rate, single_spun = measure(servers[:processes], [spinner] * busy, callers, 1, options.seconds)
        ratio = (rate / single_rate + spun) / (1 + single_spun)
        print(f"{name:24}{rate:10.1f}{single_rate:10.1f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
