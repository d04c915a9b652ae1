"""All counting: indexes, TFDS metadata, and scans."""
