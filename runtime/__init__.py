"""Model files, inference back ends, devices, and the code that the detector and the embedder share."""
