"""Keeps the copy of a user's project that a run is made with. A script's ranks load `saved` and `packages` too."""
