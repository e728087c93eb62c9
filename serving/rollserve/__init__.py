"""An LLM server for Amazon SageMaker, and a drop-in for DJL Serving (LMI)."""
