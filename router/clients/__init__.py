"""Who calls: keys, and what their holders are entitled to."""
