"""Any tensor program as data, and the loop nests that its own reads and writes call for."""
