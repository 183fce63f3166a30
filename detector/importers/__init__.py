"""Conversion of the detector checkpoints of other projects."""
