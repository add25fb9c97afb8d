"""This package turns an operator and its knobs into TIR."""
