"""Tests of the detector package."""
