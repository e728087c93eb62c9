"""What a model's chat template needs, and the markup of its thoughts and its tool calls."""
