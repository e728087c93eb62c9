"""`rollserve check`: runs a real start-up with no port, or an estimate, and prints the findings."""
