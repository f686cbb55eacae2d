"""Copies that stand in for views, and keeping the two sides in step."""
