"""Which engines there are, what they serve and hold, and whether they are up."""
