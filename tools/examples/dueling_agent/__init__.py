"""An example agent built from `cmfjax.dueling` and the guard of `cmfjax.training`."""
