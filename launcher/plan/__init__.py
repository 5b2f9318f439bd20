"""Predicts a job's memory and step time, and searches its layouts. It is pure arithmetic, with no torch."""
