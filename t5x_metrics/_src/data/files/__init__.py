"""From users' files to pairs of texts, one row at a time."""
