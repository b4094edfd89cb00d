"""`limpet bench placement`: how warm each policy keeps the caches of a stand-in fleet."""
