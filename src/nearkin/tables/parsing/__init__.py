"""Parsers for cells of text: numbers, dates, times of day and categories."""
