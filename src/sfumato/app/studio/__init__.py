"""The web interface. It holds the state of each browser tab and calls the pipelines."""
