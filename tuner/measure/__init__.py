"""Workers, and their processes that build, check and time candidates."""
