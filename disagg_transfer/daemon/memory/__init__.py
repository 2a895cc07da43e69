"""Pools, slots and who holds them, and the canary's checks on them."""
