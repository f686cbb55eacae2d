"""Running the loss so that each use of a parameter yields the factors of its gradient."""
