"""YOLOv7 with multiscale attention: network, inference and training."""
