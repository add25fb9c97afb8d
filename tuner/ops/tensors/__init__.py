"""This package has each dense family's test cases, reference results and torch baseline."""
