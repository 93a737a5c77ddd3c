"""Experts that are grown onto a resonance-routed mixture."""
