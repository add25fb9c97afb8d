"""A tuned kernel timed beside the libraries that it would replace."""
