"""How each kind of engine words its errors, its token counts and its metrics."""
