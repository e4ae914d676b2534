"""`Queue`: requests that each need one execution, alone or in a batch."""
