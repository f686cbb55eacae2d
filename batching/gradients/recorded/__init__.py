"""`compile=True`: a chunk's whole computation, recorded once and then run as a graph."""
