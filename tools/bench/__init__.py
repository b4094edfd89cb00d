"""Traffic shapes, a stand-in engine, and comparisons."""
