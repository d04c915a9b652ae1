"""Which reader gets which records, and in what order: integers in, integers out, no I/O."""
