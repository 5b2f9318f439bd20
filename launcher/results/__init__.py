"""Turns runs into figures, listings, reports and exports."""
