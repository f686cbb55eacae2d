"""The private parts of PyTorch, under our names. No other package names one."""
