"""Reads other tools' files and flags into a job, and writes them from one."""
