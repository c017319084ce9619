"""How an evaluation gets its model: as a folder, or from a server."""
