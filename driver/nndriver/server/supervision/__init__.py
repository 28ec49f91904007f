"""A process that keeps the service alive: its workers do all that can crash or hang."""
