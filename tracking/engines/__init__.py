"""Engines that run the pipeline on live cameras or on video files, in this process or on a Ray cluster."""
