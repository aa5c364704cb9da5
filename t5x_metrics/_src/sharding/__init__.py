"""The mesh, and where arrays go."""
