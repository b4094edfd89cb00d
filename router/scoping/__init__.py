"""Keeps named clients apart inside the engines: their caches, stored responses and priorities."""
