"""The table of a comparison: a row for each value, as CSV or XLSX."""
