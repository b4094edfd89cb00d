"""What runs beside a router: batch jobs, checks, replay, benchmarks, and `limpet up`."""
