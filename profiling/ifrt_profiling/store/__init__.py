"""The schema of events, the files that hold them, and their columns in memory."""
