"""Tuning records and their database. Needs neither TVM nor torch."""

from tilewright.records.database import Database
from tilewright.records.record import Record

__all__ = ["Database", "Record"]
