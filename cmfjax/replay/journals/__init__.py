"""Recorded runs: in SQLite, in JSON, and in areev's stores."""
