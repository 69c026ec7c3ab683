"""The `dit-wrapper` command. Its functions are not public."""
