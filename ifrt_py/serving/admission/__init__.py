"""What `Queue` and `Engine` share: the line in front of the device, and their threads' lifetime."""
