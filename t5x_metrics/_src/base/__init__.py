"""Trees, dtypes, argument checks, files, processes and the console."""
