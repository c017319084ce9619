"""One file for each command. It has `declare(parser)`, and `run(options, terminal)`, which gives the exit code."""
