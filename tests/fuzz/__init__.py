"""A differential fuzzer for the passes: see docs/testing.md."""

from tests.fuzz import fragments, half_precision, scenarios

__all__ = ["fragments", "half_precision", "scenarios"]
