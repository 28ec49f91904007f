"""From the outputs of a model to classes and boxes, for the commands and the service alike."""
