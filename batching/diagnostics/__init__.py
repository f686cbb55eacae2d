"""Tools that show what a mapped function does."""
