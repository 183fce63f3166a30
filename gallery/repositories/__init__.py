"""Queries, one module per table. Each function runs in the caller's transaction."""
