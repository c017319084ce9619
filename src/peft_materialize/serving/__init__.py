"""What serving a merge takes with any engine: the routes' protocol and client, and the merge as plain values."""
