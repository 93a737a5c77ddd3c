"""A BERT-style sentence encoder: its network, its sources, and reading texts with it."""
