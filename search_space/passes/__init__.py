"""The passes rewrite a program in the IR, and plan it as loop nests and contractions."""
