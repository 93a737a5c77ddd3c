"""Training a skill's weights by gradient descent, whichever method shapes them."""
