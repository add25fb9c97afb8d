"""The arithmetic of the built-in operators, in TE. docs/internals.md follows it from here to machine code."""
