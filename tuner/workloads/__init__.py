"""This package reads operators as people write them: on the command line, and in CSV, TOML and JSON files."""
