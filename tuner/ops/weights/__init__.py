"""This package makes the tensors of a `QuantizedWeight`, from float weights and from other programs' layouts."""
