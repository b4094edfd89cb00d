"""A fleet on a simulated clock, behind the serving policy. Benchmarks and replay share it."""
