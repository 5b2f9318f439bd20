"""Holds what a rank does around a user's script.

The script may have a package of its own by the name of ours, so `boot.py` loads ours under another name. These
modules therefore import relatively, and otherwise import only the standard library and what the script has imported.
"""
