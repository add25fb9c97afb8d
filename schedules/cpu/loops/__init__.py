"""This package emits the IR as vector loops: plain nests, and the staging and the epilogues of other steps."""
