"""From an operator and its knobs to TIR."""
