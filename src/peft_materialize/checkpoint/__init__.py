"""Reading a base model."""
