"""A fleet on a simulated clock, behind the real scheduler. Benchmarks and replay share it."""
