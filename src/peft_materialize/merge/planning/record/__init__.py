"""Compares a merge's weights and tokenizer with the record that `RecordCallback` saved, without a forward pass."""
