"""Values that merge, and the Accumulator. No files, clocks, threads or gin."""
