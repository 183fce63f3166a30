"""Tests of tracking.pipeline."""
