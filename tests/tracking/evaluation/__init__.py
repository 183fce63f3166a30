"""Tests of tracking.evaluation."""
