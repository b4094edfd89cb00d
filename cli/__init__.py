"""The `limpet` command."""
