"""The tick, the host life cycle and the workers that act."""
