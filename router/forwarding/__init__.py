"""Takes a request to an engine, and its reply back."""
