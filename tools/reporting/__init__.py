"""How replay, the check and the benchmarks show their progress and their results."""
