"""Batch processing of files: output paths, fingerprints and the runner."""
