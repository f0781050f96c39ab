"""Codes, templates and source references for the DICOM SR and SEG writers."""
