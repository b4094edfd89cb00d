"""The half that decides: who may send, whose turn it is, which engine, and whether to retry."""
