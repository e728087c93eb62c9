"""`rollserve check`: a real start-up with no port, and what it found, set out for a person."""
