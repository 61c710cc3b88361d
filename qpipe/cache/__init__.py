"""The content-addressed cache: keys, the store, and the lock file."""
