"""What every quantisation from real inputs shares, and the rounding of low-bit weights from them."""
