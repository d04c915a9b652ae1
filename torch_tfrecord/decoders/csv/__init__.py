"""CSV rows to cells, and cells to columns."""
