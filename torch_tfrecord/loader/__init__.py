"""`DataLoader`, which tells a chain its job, and resumes it on any layout."""
