"""From users' files and frames to pairs of texts, one row at a time."""
