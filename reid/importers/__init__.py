"""Conversion of the embedder checkpoints of other projects."""
