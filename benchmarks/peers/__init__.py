"""What the commands do, as the scripts that a user of transformers would write."""
