"""Video input, single-camera tracking, cross-camera association, and the pipeline and engines that run them."""
