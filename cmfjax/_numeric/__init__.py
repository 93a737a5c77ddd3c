"""Small helpers for arrays, pytrees and statistics, which every package shares."""
