"""`limpet batch`: runs a file of requests through a router, in the order that reuses the most."""
