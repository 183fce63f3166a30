"""Tracking results in the MOTChallenge format, and their metrics."""
