"""The service: one worker's sessions, models and front ends, and the supervisor above it."""
