"""How serving processes share a machine: their total rate at default settings, over that at one thread each.

A busy neighbour's progress counts towards the total, in CPUs. The processes that serve saved models have no torch.
"""

import multiprocessing
import os
import threading
import time

import numpy as np

import tilewright as tw
from benchmarks.runner import THREADS, Benchmark, in_new_process

SECONDS = 3  # for each measurement
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CPUS = len(os.sched_getaffinity(0))
THREAD_COUNTS = (1, CPUS, 4 * CPUS)
# Each has a name, and the numbers of serving processes, of calling threads in each, of threads for a call, and of
# processes that only spin.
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


def torch_model(kind):
    import torch
    import transformers

    if kind != "generate":
        return transformers.AutoModel.from_pretrained(MINILM)
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=4096))
    tw.quantize(model, "int8", 32, activations="int8")
    return model


def prepare(kind, settings):
    """Tune what this kind of server runs, and save it if it is a saved model."""
    import torch

    options = {"db": settings.db, "trials": settings.trials, "threads": THREADS, "progress": False}
    if kind == "kernel":
        tw.tune(tw.ops.linear(16, 384, 384), **options)
        return
    model, inputs = torch_model(kind), {name: torch.from_numpy(array) for name, array in TOKENS.items()}
    tw.tune_model(model, kwargs=inputs, **options)
    if kind != "compiled":
        tw.save_model(model, settings.folder / f"sharing-{kind}", kwargs=inputs, db=settings.db, threads=THREADS)


def saved_calls(kind, settings):
    """Return a function from a thread count to a call of the saved model."""
    folder = settings.folder / f"sharing-{kind}"
    models = {threads: tw.load_model(folder, threads=threads) for threads in THREAD_COUNTS}
    if kind == "generate":
        return lambda threads: lambda: models[threads].generate(**TOKENS, min_new_tokens=16, max_new_tokens=16)
    return lambda threads: lambda: models[threads](**TOKENS)


def torch_calls(kind, settings):
    """Return a function from a thread count to a call of the bound kernel or the compiled model."""
    import torch

    if kind == "kernel":
        function = tw.load(tw.ops.linear(16, 384, 384), settings.db).bind(weight=torch.randn(384, 384))
        inputs = [torch.randn(16, 384)]
    else:
        function = tw.compile(torch_model(kind), settings.db)
        inputs = list(map(torch.from_numpy, TOKENS.values()))

    def call_on(threads):
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        return lambda: function(*inputs)

    return call_on


def serve(kind, settings, connection):
    """Answer each order with the number of calls that were made in its time."""
    call_on = (saved_calls if kind in ("saved", "generate") else torch_calls)(kind, settings)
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


def start(target, *arguments):
    """Start a process, and return it with the connection on which it takes orders."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*arguments, theirs), daemon=True)
    process.start()
    return process, ours


def rates(servers, spinners, callers, threads, seconds):
    """Return the servers' calls a second, and the CPUs that the spinners got."""
    end = time.time() + seconds
    for server in servers:
        server.send((callers, threads, end))
    for spinner in spinners:
        spinner.send(end)
    return sum(server.recv() for server in servers) / seconds, sum(spinner.recv() for spinner in spinners) / seconds


def measure(kind, settings):
    in_new_process(prepare, kind, settings)
    processes, (spinner, *servers) = zip(start(spin), *(start(serve, kind, settings) for _ in range(4)), strict=True)
    for server in servers:
        server.recv()
    for name, server_count, callers, threads, spinner_count in SITUATIONS:
        serving, spinning = servers[:server_count], [spinner] * spinner_count
        for server in serving:  # each measurement starts with whole teams, as after a quiet spell
            rates([server], [], 1, CPUS, 0.3)
        rate, spun = rates(serving, spinning, callers, threads, SECONDS)
        single_rate, single_spun = rates(serving, spinning, callers, 1, SECONDS)
        ratio = (rate / single_rate + spun) / (1 + single_spun)
        yield {"situation": name, "calls/s": f"{rate:.1f}", "at 1 thread": f"{single_rate:.1f}", "ratio": ratio}
    for process in processes:
        process.terminate()


KINDS = {"saved MiniLM": "saved", "generate": "generate", "bound kernel": "kernel", "compiled MiniLM": "compiled"}
BENCHMARKS = {"rates": Benchmark(KINDS, measure, trials=1)}
