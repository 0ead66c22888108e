"""The configuration: its models, units and loading."""
