"""Frame rendering for overlay videos and still images."""
