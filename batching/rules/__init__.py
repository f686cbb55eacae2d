"""How operators run under our levels. Nothing is registered with PyTorch before `load`."""
