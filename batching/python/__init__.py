"""What Python code means for a group of examples. The interpreter and the compiler both run it."""
