"""How many tokens a second one router can carry, from the CPU time of each of its processes."""
