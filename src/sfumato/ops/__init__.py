"""Image operations without learned parameters."""
