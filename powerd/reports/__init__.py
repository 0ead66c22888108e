"""What the database says about the past, in words and figures."""
