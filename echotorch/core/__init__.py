"""Types and helpers that every other package uses: cines, errors, views, reasons, measures and devices."""
