"""`Buckets`: padding requests to compiled shapes, and cutting their outputs."""
