"""Molecules and their labels: readers, units, caches, named sets and splits."""
