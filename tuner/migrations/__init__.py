"""This package migrates stored data. Each module converts one kind of older data, as that data is read.

No other code knows an older format. This package loads neither torch nor TVM, since saved models are read without them.
"""
