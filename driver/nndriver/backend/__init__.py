"""What a backend implements, and the helpers that backends share."""
