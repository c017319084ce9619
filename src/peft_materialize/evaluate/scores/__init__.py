"""What an evaluation measured, and what can be concluded from it."""
