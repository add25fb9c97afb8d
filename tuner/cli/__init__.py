"""This package is the `tilewright` command. `main.py` lists its subcommands."""
