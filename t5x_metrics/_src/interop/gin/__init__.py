"""Finding, parsing and checking gin files."""
