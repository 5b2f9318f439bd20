"""Imports the heavy libraries once on a node, in a warm process, and forks the ranks and their launcher from that.

It runs in the ranks' interpreter, under the name `_gptlaunch`, so it needs only the standard library.
"""
