"""`limpet up`: starts engines on this machine, keeps them alive, and replaces them on an edit."""
