"""Traces, fleets and other tables, read as people save them."""
