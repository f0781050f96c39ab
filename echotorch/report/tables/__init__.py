"""CSV files and Excel workbooks."""
