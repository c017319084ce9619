"""Which checkpoint to ship: statistical tests, verdicts, the pick and the race's rule."""
