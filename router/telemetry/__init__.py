"""What an operator sees: metrics, the status and its verdict, logs and traces."""
