"""Defines the two kinds of error that the pretend GPU raises."""


class BrokenRule(RuntimeError):
    """Reports what a real GPU would refuse too."""

    # A traceback then shows the name alone.
    __module__ = "builtins"


class Unsupported(RuntimeError):
    """Reports what a real GPU could do, and the pretend one cannot."""
