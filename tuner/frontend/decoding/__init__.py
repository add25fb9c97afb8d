"""Language models of transformers, with a cache of keys and values that is updated in place."""
