"""Dense registration, wall tracking and strain."""
