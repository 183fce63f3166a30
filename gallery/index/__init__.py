"""Nearest-neighbor search over the embeddings of crops."""
