"""Programs whose format is StableHLO, from text, bytecode or HLO. Reading one imports jax."""
