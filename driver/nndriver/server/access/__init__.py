"""Who may call a service: its address, tokens and TLS."""
