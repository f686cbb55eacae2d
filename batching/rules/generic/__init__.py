"""The rules that need no knowledge of the operator."""
