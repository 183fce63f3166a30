"""The PyTorch modules of the YOLOv7 family."""
