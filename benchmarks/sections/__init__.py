"""The sections of `gpu_speed.py`. Each yields a name and a function for each of its rows."""
