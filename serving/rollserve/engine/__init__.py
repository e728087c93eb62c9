"""Rolling batch: scheduling, sampling and stopping. It knows no protocol and no model."""
