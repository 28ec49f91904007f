"""What the commands do beyond running a model: verification, tuning and conformance."""
