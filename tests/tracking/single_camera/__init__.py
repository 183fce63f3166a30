"""Tests of tracking.single_camera."""
