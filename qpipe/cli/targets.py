def targets() -> None:
    pass
