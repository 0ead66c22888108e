"""Adapters that switch hosts on and off."""
