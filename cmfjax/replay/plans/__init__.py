"""Plans: their graphs, conditions and reducers, and the tools that their nodes are bound to."""
