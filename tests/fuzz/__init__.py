"""Differential fuzzing of the C core against its twin, under AddressSanitizer and UBSan."""
