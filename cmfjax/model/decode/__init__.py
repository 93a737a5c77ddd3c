"""Generating: fixed shapes, prefill, sampling and the decoding loop."""
