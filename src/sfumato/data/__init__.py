"""Training data: metadata, captions, augmentation, the cache and datasets."""
