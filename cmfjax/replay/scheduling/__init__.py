"""The pure scheduler: from a state and events to the next state and commands."""
