"""Schedules for any tensor program."""
