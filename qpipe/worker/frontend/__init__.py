"""What the user brings: models, weights and data."""
