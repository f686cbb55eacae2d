"""The back end for CPUs. A group of examples runs together, one in each lane of a few registers."""
