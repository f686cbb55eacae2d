"""A mapped function that uses autograd itself: flags, hooks, `grad`, `.backward()` and `.grad`."""
