"""What every layer may use: argument checks, files, the console and other processes."""
