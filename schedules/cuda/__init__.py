"""Schedules for NVIDIA GPUs: scalar TIR for one thread, over the primitives of device.cuh."""
