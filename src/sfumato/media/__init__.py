"""Reading and writing images, animations, videos and text."""
