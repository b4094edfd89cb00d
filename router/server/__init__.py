"""Puts the router together."""

from .app import Router

__all__ = ["Router"]
