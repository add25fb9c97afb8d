"""A saved language model's `generate`: its options, its loop, its sampling and its cache."""
