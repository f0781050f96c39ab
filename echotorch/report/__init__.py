"""Writers of results: JSON, tables, HTML, images, video and DICOM."""
