"""Annotations, augmentation, losses and recipes for training the detector."""
