"""Runs StableHLO on symbols. Importing this imports jax."""
