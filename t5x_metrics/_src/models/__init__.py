"""The model protocol, checkpoints, decoding and losses, and a folder for each family."""
