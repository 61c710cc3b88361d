def schema() -> None:
    pass
