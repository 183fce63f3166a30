"""Tests of cross-camera association."""
