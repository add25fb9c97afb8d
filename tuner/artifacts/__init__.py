"""The container that bundles, packs and saved models are stored in. It needs only the standard library.

An artifact is a folder with a manifest, which holds the artifact's content as JSON and lists every file that belongs to
it. `manifest` and `files` read an artifact. `transaction` writes one, and `commit` puts it in place atomically.
"""
