"""Trees, inputs, levels, outputs and errors. Nothing here knows an operator by name."""
