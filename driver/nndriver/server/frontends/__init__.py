"""One package for each protocol. Each only translates calls, results and errors."""
