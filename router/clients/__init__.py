"""The side that faces clients: sockets, paths, keys and request bodies."""
