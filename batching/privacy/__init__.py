"""The step of private training: clipped gradients, noise, and several processes."""
