"""The images in a request: getting their bytes, decoding them, and their place in a prompt."""
