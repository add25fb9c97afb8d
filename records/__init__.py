"""Tuning records and their database. This package needs neither TVM nor torch."""

from tilewright.records.database import Database
from tilewright.records.filters import Filter
from tilewright.records.record import Record
from tilewright.records.reports.comparison import diff
from tilewright.records.reports.html.page import report
from tilewright.records.store.exchange import export_records, import_records, merge
from tilewright.records.store.maintenance import prune

__all__ = ["Database", "Filter", "Record", "diff", "export_records", "import_records", "merge", "prune", "report"]
