"""Tables of what functions do that are written in C, each by the function itself."""
