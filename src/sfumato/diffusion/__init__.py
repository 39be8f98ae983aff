"""Noising processes, guidance and samplers: tensors in, tensors out."""
