"""Findings about an evaluation's scores, and about comparing them."""

from ..types import Kind

KINDS: dict[str, Kind] = {}
