"""Which backend serves this model on this hardware, and with how much memory."""
