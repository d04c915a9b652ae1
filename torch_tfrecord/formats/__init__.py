"""Splitting bytes into records, and decoding many records into columns."""
