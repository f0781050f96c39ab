"""DICOM decoding: tags, calibration, timing and pixel data."""
