"""Adapters that read a cluster, and move and drain its work."""
