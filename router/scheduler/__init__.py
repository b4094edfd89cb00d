"""The half that decides: who may, whose turn it is, which engine, and whether to retry."""
