"""Looking at a model without changing it: scores, hidden states and traces."""
