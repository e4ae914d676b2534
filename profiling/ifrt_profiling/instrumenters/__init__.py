"""Makes the work of other libraries, and of web frameworks, appear in the books."""
