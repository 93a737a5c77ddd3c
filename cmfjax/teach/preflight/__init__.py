"""Before any long work: what a run will cost, and whether its data and machine allow it."""
