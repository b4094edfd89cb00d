"""What an operator changes: engines, keys, adapters, weights and pauses."""
