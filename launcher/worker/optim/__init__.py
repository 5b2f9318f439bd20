"""Holds the optimizers and the gradient clipping of the built-in trainer."""
