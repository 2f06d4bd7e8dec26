"""Values that are kept beside an index's rows, and the `where=` conditions on them."""
