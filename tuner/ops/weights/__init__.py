"""What a `QuantizedWeight` is made from: float weights, streams of bits, and other programs' layouts."""
