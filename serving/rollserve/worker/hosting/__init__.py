"""Runs the handlers and middleware that were written for AWS's vLLM container."""
