"""The per-camera stage, which turns detections into tracks and sighting updates without using the gallery."""
