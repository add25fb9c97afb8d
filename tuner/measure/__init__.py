"""Worker processes that build, check and time candidates."""
