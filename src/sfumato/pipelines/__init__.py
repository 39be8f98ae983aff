"""Inference pipelines: style transfer, text to image, video and grids."""
