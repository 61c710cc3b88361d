"""Holds the passes that only the standalone runtime needs."""

ORDER = "both-branches", "spectrogram", "spectrogram-of-codes"
