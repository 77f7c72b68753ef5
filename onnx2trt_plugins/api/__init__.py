"""The verbs, one a file: the only place that joins rewrite, engine and compare."""
