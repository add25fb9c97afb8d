"""Plans, and the executor that runs them. Nothing here imports torch."""
