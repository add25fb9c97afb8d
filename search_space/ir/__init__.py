"""The IR: any tensor program as data, and the loop nests that compute it."""
