"""Turns finished executions into records, and hands those to observers."""
