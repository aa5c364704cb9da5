"""The four jobs, which Python calls directly and the commands through gin."""
