"""The half that moves bytes: it accepts, reads a body, finds its media, sends and relays."""
