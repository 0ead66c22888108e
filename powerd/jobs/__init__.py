"""Planned work: reservations, run-time estimates and workflow planning."""
