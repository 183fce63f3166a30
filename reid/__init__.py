"""The embedder: network, inference, training, CMC and mAP."""
