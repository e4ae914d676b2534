"""Watches the requests that are slower than usual, to learn what they do on the host."""
