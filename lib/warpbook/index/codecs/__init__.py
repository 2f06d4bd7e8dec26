"""The ways in which an inverted list stores a vector."""
