"""Decides when each request may go to an engine, and whose turn it is. No I/O."""
