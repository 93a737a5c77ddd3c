"""The network: its settings, its weights and the forward pass."""
