"""Has Python read the run's copy of any file of the project that was edited after the launch.

Every path stays the user's own, so `__file__`, editable installs and outputs are as they would be without gptlaunch.
"""
