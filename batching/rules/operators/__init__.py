"""The rules, one file for each family of operators."""

# The files that the loader imports. Where two have a rule for one operator, the earlier one's is
# tried first. Within a file, the order is that of its lines.
FAMILIES = (
    "dropout",  # before recurrent_kernels
    "attention",  # before attention_dropout
    "cross_entropy",  # before losses
    "running_statistics",  # before norms
    "arithmetic",  # before linear
    "linear",  # before sparse and tangents
    "pooling",  # before shapes
    *("answers", "attention_dropout", "attention_kernels", "autocast"),
    *("bags", "cells", "control_flow", "convolution", "counts", "distinct", "duals"),
    *("embedding", "flex", "foreign_rules", "grouped", "histograms", "indexing", "linalg"),
    *("linear_cross_entropy", "losses", "masks", "memory", "norms", "packing", "quantisation"),
    *("random", "ranges", "recurrence", "recurrent", "recurrent_kernels", "reductions", "search"),
    *("sampling", "shapes", "sparse", "spectra", "statistics", "subscripts", "tangents"),
    "transformers",
)
