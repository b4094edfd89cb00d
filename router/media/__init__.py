"""Reads what placement needs from a request body, without decoding any media."""
