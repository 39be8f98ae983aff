"""The two papers' experiments, at any scale."""
