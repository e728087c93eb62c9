"""Sends SageMaker's captured requests to a server again, and explains how the replies differ."""
