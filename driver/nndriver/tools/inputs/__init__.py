"""From a user's files to a model's inputs."""
