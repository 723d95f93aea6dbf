"""The result record, its store, and the matrix."""
