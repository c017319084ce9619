"""Where a plan is written, and how it is published."""
