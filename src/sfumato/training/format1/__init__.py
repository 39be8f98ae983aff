"""Training of the networks of Sfumato 0.6.0 (format 1), whose inference code is in `storage.format1`."""
