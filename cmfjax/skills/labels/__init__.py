"""Skills that choose one of a closed set of answers, with no gradient through the backbone."""
