def merge() -> None:
    pass
