"""Findings about what a checkpoint or a base holds, and where it came from."""

from ..types import Kind

KINDS: dict[str, Kind] = {}
