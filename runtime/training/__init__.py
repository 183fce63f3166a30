"""Recipes, layers, optimizers and the training loop that the detector and the embedder share."""
