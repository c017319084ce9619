"""A results folder: what a sweep stores, and how it is read back."""
