"""Running a program on groups of examples."""
