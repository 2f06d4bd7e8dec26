"""Runs notebooks, checks and times what they offer, and records it."""
