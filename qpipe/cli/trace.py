def trace() -> None:
    pass
