"""What finished runs show: their figures, comparisons and reports."""
