"""What both ends of a connection need: addresses, messages and shared memory."""
