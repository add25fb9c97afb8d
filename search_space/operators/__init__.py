"""Operator specs: frozen data that names a problem."""
