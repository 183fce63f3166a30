"""The PyTorch modules of the embedders."""
