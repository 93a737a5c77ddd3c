"""A larger model that answers prompts, and writes more."""
