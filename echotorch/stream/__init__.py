"""Segmenting frames as they arrive."""
