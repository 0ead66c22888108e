"""What to do next, as pure functions, and the guard that has the last word."""
