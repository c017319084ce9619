"""Reading the inputs of a merge: the base, a checkpoint, its adapter and what its trainer saved."""
