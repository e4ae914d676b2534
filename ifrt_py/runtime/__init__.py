"""Clients, executables, requests and executions: the way of a call from `execute` to its record."""
