"""Datasets, the cache, the training loop and a task per kind of model."""
