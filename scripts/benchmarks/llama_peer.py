"""llama.cpp through its C interface, as the peer of the suite `language`. Build its library for this CPU, and have
llama-cpp-python's bindings load that: see docs/benchmarks.md.

    python scripts/benchmarks/llama_peer.py FILE FLASH CONTEXT TOKEN ...    # prints the next token
"""

import ctypes
import sys

import llama_cpp as api
import numpy as np

THREADS = 2
_SILENT = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_SILENT, None)
api.llama_backend_init()


def quantize(source, target, kind):
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


def load(path):
    return api.llama_model_load_from_file(str(path).encode(), api.llama_model_default_params())


class Session:
    def __init__(self, model, flash, context):
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash)
        self._context = api.llama_init_from_model(model, options)
        self._count = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def keep(self, tokens):
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, tokens, -1)

    def logits(self, tokens):
        ids = (api.llama_token * len(tokens))(*tokens)
        if api.llama_decode(self._context, api.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._count,))

    def close(self):
        api.llama_free(self._context)


if __name__ == "__main__":
    flash, context, *tokens = map(int, sys.argv[2:])
    print(Session(load(sys.argv[1]), flash, context).logits(tokens).argmax(), flush=True)
