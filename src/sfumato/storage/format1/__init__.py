"""Inference code for models of format 1. It is imported only when such a model is loaded."""
