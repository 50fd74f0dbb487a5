"""Readers that turn each kind of source into batches of cells."""
