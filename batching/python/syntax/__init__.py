"""From a function to a program: a flat list of instructions on registers."""
