"""The search loop, its cost model and its budget."""
