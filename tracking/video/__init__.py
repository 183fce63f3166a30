"""Read, decode and write video files and RTSP streams."""
