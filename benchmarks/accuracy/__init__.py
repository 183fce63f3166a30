"""Benchmarks of tracking, association and identification accuracy."""
