"""The ways into a map: `vmap`, its traced form, and levels opened by hand."""
