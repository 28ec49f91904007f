"""From source to programs, with a cache on disk and builds in parallel."""
