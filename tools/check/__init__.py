"""`limpet check`: what a repeat saves on running engines, and what stands in its way."""
