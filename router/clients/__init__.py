"""Named clients: their keys, quotas and usage, and keeping them apart in the engines' caches."""
