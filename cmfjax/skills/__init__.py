"""Making skill records."""
