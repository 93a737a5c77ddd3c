"""What drives the scheduler: a live run, a verification, or a rehearsal under another plan."""
