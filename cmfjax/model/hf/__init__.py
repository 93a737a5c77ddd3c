"""Hugging Face checkpoints: reading them, converting them, and writing them back."""
