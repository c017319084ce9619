"""From the files that an evaluation wrote to plain scores and samples. One module for each harness."""
