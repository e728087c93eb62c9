"""Which backend serves this model on this hardware, and the proof that it does so correctly."""
