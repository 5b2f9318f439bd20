"""Follows a script that trains with Hugging Face's Trainer."""
