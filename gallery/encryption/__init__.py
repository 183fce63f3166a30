"""Encryption of stored camera passwords and webhook secrets."""
