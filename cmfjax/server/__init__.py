"""Serving a file behind the OpenAI API. It needs the `serve` extra."""
