"""Calls and inspects a user's model in plain torch, for the layers that quantise, capture and tune it."""
