"""Facts and documents, as people read them. One module for each view."""
