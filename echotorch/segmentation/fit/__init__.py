"""The atlas fit, its temporal fusion with speckle motion, and user corrections."""
