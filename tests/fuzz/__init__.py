"""Differential fuzzing of the C core against its reference in Python, under AddressSanitizer and UBSan."""
