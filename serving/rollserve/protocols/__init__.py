"""Wire formats. Each is a parser to the one request type, and a writer from the one event type."""
