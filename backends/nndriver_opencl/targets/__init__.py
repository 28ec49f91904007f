"""What a device can do, as data that kernel generation reads."""
