"""From a folder and an environment to typed settings and a model on disk."""
