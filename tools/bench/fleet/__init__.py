"""`limpet bench fleet`: what routing by image gains, on real engines with real images."""
