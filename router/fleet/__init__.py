"""Which engines there are, what they serve, and whether they are up."""
