"""Chooses engines. No I/O and no clock, so that simulations run the code that serves."""
