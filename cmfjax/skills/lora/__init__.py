"""Skills that add low-rank factors to the backbone's matrices."""
