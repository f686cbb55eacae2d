"""The arguments and results of a call: nested containers, their leaves, and parts of a batch."""
