"""How products and attention are divided among threads, and what each division costs."""
