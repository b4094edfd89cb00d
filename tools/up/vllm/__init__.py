"""Runs stock `vllm serve` processes as the engines of `limpet up`."""
