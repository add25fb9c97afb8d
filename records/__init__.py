"""Tuning records and their database. Needs neither TVM nor torch."""

from tilewright.records.comparing import diff
from tilewright.records.database import Database
from tilewright.records.exchange import export_records, import_records, merge
from tilewright.records.filters import Filter
from tilewright.records.html.page import report
from tilewright.records.maintenance import prune
from tilewright.records.record import Record

__all__ = ["Database", "Filter", "Record", "diff", "export_records", "import_records", "merge", "prune", "report"]
