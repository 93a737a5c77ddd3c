"""The work folder: resuming a run, sharing it between hosts, and replaying its training."""
