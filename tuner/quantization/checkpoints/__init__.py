"""Folders that hold a quantised model: Tilewright's own, GPTQ's and AWQ's."""
