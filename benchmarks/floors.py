"""The least ratio to the fastest tuned peer that we hold ourselves to, for each contender and workload."""

FLOORS = {
    "default": {
        "csv": 12,
        "table": 9,
        "ragged": 9,
        "tokens": 7.5,
        "raw": 5.5,
        "fixed": 4,
        "gzip": 1.8,
        "crops": 1.6,
        "large": 1.2,
    },
    "drop-in": {"raw": 4.5, "table": 7},
}
