"""Stored formats: model directories, style files and imported checkpoints."""
