"""Quality control: per-frame metrics, checks, scenes, calibration and uncertainty."""
