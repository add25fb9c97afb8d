"""Plans, and the native driver that runs them. Nothing here imports torch."""
