"""Whether a result may be published, and whether a folder is what its manifest says."""
