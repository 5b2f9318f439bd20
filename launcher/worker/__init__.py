"""What runs on a rank. Nothing outside this package imports torch."""
