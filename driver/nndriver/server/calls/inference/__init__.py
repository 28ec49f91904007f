"""What the Open Inference Protocol means, whichever transport brings it."""
