"""Accuracy and performance benchmarks, each run as `python -m benchmarks.<module>`."""
