"""Runs the data path in several processes, before one scheduler."""
