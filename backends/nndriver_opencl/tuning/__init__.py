"""Measures tilings on the device, and keeps the fastest."""
