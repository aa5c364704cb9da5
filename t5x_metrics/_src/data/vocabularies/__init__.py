"""The kinds of stored vocabulary, a file each."""
