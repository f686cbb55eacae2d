"""Control flow and collectives that know about the open maps."""
