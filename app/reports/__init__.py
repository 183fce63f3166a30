"""HTML and CSV reports of sightings."""
