"""Where input files lie: a local folder or the Hub."""
