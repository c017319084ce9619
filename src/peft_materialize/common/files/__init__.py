"""Digests, durable writes, leases and atomic publishing."""
