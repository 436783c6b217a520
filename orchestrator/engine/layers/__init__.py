"""The layers that all model families are built from. Each loads its own slice of the weights."""
