"""vLLM's engine core behind our `Engine` interface. It gives tokens; text and stopping are ours.

Importing most of these modules imports vLLM, so call `environment.prepare` first.
"""
