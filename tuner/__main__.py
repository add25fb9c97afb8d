"""This module lets `python -m tilewright` run the command line."""

from tilewright.cli.main import main

main()
