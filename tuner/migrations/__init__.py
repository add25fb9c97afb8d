"""Migrations of stored data. Each module turns one kind of older data into the current form, as that data is read.

No other code knows an older format. This package loads neither torch nor TVM, since saved models are read without them.
"""
