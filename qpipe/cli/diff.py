def diff() -> None:
    pass
