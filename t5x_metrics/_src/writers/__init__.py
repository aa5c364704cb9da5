"""From values to the screen and to disk, one file a back end."""
