"""Takes events from a running process: the ledger, trace sessions and the sampler."""
