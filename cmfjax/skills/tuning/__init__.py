"""Training a skill's weights by gradient descent, whichever form they take."""
