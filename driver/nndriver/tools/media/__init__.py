"""Reads and writes photos, video and sound, through Pillow and PyAV."""
