"""`limpet bench chaos`: numbered requests through real routers, under a seeded mix of faults."""
