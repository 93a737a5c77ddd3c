"""What a run tells its user: verdicts, notes, provenance and the page."""
