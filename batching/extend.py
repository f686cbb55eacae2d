"""For authors of rules and transforms."""
