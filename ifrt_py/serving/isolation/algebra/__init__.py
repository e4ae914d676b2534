"""The operations of a symbolic run, in which the ops of every format are written."""
