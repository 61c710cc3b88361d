"""Read the samples that users have, one at a time."""
