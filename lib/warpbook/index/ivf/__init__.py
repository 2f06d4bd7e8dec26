"""Inverted lists: each vector is kept with its nearest centre, and a search reads only the lists near the query."""
