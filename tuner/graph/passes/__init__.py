"""The passes that rewrite a `ModelGraph` in place. `pipeline.py` lists them in order."""
