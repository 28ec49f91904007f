"""From a model's outputs to results that people can read, draw and save."""
