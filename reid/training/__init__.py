"""Sampling, augmentation, losses and recipes for training the embedder."""
