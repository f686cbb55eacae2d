"""Python numbers that differ between examples."""
