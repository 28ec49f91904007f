"""Places operations on backends, specialises plans and runs them."""
