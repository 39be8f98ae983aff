"""The user interfaces. They parse, call and print."""
