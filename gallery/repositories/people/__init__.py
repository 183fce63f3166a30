"""Queries on identities, sightings and crops."""
