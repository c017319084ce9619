"""`--quantize`: a step from a plan of floats to the plan that is written."""
