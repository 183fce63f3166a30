"""Batched detection, embedding and tracking of the frames of several cameras."""
