"""Tests of the reid package."""
