"""Finds a request's media, chooses an engine for it and relays the reply."""
