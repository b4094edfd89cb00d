"""What an operator sees and controls."""
