"""`limpet bench engine`: the engine's speed, beside that of `transformers serve`."""
