"""This folder goes on vLLM's PYTHONPATH, since vLLM's Python may lack Limpet."""
