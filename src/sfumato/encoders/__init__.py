"""Frozen parts: autoencoders and VGG-16 style statistics."""
