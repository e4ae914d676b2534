"""What changed between two periods, and when a change came within one."""
