"""Replays recorded requests through the placement policies, with no engine."""
