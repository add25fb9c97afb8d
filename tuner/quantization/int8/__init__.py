"""Calibrated 8-bit models: their modules, and how they are fitted and chosen."""
