"""`nndriver serve` and its options."""
