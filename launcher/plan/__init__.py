"""Predicts a job's memory and step time, and searches its layouts. Pure arithmetic, with no torch."""
