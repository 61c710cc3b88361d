"""Formats values for generated code, so that whatever a user wrote stays text."""

import re
import unicodedata

__all__ = ["byte_rows", "c_float", "c_text", "cmake_text", "comment", "identifier", "token"]


def identifier(name: str, otherwise: str = "model") -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_").lower()
    return words if words[:1].isalpha() else f"{otherwise}_{words}".rstrip("_")


def token(name: str) -> str:
    """Makes a name fit for the end of an identifier, and keeps its case."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def c_text(text: str) -> str:
    return re.sub(rb"[^\w .+-]", lambda byte: b"\\%03o" % ord(byte[0]), text.encode()).decode()


def cmake_text(text: str) -> str:
    """Escapes text for a quoted CMake argument."""
    return re.sub(r'[\\"$@]', r"\\\g<0>", text)


def c_float(value: float) -> str:
    return f"{value:.9e}f"


def comment(text: str) -> str:
    """Makes text fit for one line of a C comment."""
    return re.sub(r"[^\w .,:+()\[\]-]", "_", text)


def byte_rows(data: bytes) -> str:
    """Formats bytes as the body of an array's initializer."""
    items, width = f"0x{data.hex(' ').replace(' ', ', 0x')}, " if data else "", 16 * len("0x00, ")
    return "\n".join([f"    {items[start : start + width][:-1]}" for start in range(0, len(items), width)])
