"""Holds the passes that only the standalone runtime needs."""

ORDER = "both-branches", "negative-index", "spectrogram", "spectrogram-of-codes"
