"""Follows and changes what engines hold: adapters, weights, pauses and sleep."""
