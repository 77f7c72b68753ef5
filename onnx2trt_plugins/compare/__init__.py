"""Running two models on the same inputs and judging whether they agree."""
