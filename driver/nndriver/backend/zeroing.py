"""Makes a child process's new memory read as zeros, since LiteRT leaves some outputs unwritten."""

# malloc fills each block with the complement of `perturb`, unless it comes from a thread's cache.
ZEROING_MALLOC = "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0"
"""The value of the child's GLIBC_TUNABLES."""
