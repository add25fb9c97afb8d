"""Calibration inputs, and the budget of error that is measured on them."""
