"""The SQLite database of tuning records, and the files in which records are exchanged."""
