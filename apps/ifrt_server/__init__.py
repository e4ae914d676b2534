"""What `ifrt serve` runs: one process that owns the devices, the models and the books."""
