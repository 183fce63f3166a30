"""Cross-camera association: assigns identities and names to sightings."""
