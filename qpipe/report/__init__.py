"""What is said of a build: its documents, its metrics, and views of them."""
