"""Computes on fixed-size tensors and a count where the original has data-dependent sizes."""
