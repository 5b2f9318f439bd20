"""Turns runs into figures, listings, comparisons, reports and exports."""
