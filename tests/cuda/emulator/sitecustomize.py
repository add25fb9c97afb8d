"""Makes Tilewright take the CPU for a GPU, in every process that has this folder on its path."""

import sys
import time


def install(change=setattr):
    import torch

    from tilewright.runtime import gpu
    from tilewright.search_space.hardware import Hardware

    def clock(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    change(gpu, "device", lambda: torch.device("cpu"))
    change(gpu, "holds", lambda tensor: isinstance(tensor, torch.Tensor))
    change(gpu, "detect", lambda: Hardware("Emulator", "sm_90", ("large_shared", "wgmma"), cores=4))
    change(gpu, "current_stream", lambda device: 0)
    change(gpu, "finish", lambda: None)
    change(gpu, "Clock", lambda cold: clock)


if __name__ == "sitecustomize" and not sys.orig_argv[-1].endswith(("Builder", "Roller")):
    install()
