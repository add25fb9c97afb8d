"""Builds, checks and times candidates in helper processes, on this machine or on the nodes of a cluster."""
