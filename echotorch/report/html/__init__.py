"""The HTML reports and their templates."""
