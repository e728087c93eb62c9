"""Amazon SageMaker's side of the contract."""
