"""Runs searches: in batches, across threads, or as one small batch."""
