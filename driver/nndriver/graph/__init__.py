"""The graph that backends see, and how it is made from a model."""
