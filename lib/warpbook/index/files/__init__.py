"""Indexes in Faiss's file formats, both ways."""
