"""Other tools' files and flags, read into a job and written from one."""
