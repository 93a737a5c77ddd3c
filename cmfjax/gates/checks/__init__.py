"""Measurements. Nothing here changes a model file."""
