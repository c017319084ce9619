"""Each trainer's format, in a file of its own."""
