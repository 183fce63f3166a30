"""Types and utilities that every layer uses."""
