"""The simulated cluster, and replays of traces on it."""
