"""The front: sockets, limits, health, and the care of the worker. It never imports torch."""
