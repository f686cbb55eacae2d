"""What one example computes, as a graph of blocks of scalar operations. It names no processor."""
