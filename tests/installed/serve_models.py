"""Serve the folders that were built from make_models.py's, on a host with no torch and no TVM."""

import importlib.util
import json
from pathlib import Path

import numpy as np

import tilewright as tw

assert not any(map(importlib.util.find_spec, ("torch", "transformers", "tvm")))
expected = json.loads(Path("expected.json").read_text())

vectors = tw.load_model("saved-encoder").encode(expected["texts"])
np.testing.assert_allclose(vectors, expected["vectors"], atol=1e-4)

sequences = tw.load_model("saved-decoder").generate(input_ids=np.array(expected["prompt"]), max_new_tokens=8)
np.testing.assert_array_equal(sequences, expected["sequences"])
print("Both models give torch's answers, with no torch.")
