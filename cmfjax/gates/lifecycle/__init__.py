"""What changes a model file: activating, gating again, replacing and rolling back."""
