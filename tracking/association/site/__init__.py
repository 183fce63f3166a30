"""The site model: similarity and transition statistics, learned from sightings without labels."""
