"""The two ways in which a call can travel."""
