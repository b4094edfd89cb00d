"""A video's frames: where they come from, and when and how a player shows each."""
