"""Which job comes next: each checkpoint in turn, or the rounds of a race."""
