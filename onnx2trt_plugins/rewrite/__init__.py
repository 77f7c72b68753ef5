"""Finds subgraphs, proves that our ops give the same results, and replaces them."""
