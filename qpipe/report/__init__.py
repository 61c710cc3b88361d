"""Reports on a build: its documents, its metrics, and views of them."""
