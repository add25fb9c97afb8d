"""The cost model: features of candidates, the shipped prior, and corrections learned from a database or a search."""
