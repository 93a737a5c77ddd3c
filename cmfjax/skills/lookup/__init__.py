"""Tables, which answer from stored text."""
