"""How a matrix product is divided among threads, and what each division costs."""
