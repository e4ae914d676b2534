"""The server of the backend `remote`: workers on a Unix socket."""
