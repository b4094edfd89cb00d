"""`limpet bench sharing`: people and batch jobs on one fleet."""
