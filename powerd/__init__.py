"""powerd saves electricity by powering idle hosts off, and back on in time."""
