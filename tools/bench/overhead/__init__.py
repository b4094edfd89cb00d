"""`limpet bench overhead`: what a request costs the router, beside its peers."""
