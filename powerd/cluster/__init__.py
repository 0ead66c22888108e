"""Hosts, VMs, snapshots and actions, as immutable values."""
