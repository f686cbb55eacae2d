"""Cutting a batch into chunks, by a given size or by what fits in memory."""
