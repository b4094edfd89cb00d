"""Runs inside vLLM, and keeps the URLs that clients name away from private addresses (SSRF).

These files import only each other and what vLLM depends on. Compose and the chart mount them in
vLLM's own image.
"""
