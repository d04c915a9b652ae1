"""From records to columns. A decoder knows no file."""
