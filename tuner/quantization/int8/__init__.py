"""Models whose activations are int8 with fixed steps: their modules, and how those are observed and fitted."""
