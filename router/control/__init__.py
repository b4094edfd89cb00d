"""Changes what engines hold: adapters, weights and sleep, with one call for a whole model."""
