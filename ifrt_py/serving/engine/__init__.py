"""`Engine`: requests that each hold a slot for many steps. Most modules here import jax."""
