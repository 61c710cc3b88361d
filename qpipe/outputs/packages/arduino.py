"""Packs a program as an Arduino library, which PlatformIO takes too."""

import json

from qpipe.outputs.folder import Content
from qpipe.outputs.packages.archive import zipped
from qpipe.outputs.packages.contents import VENDOR, VERSION, PackageContents

_URL = "https://docs.arduino.cc/arduino-cli/library-specification"
"""The format requires a web page, and a generated library has none of its own."""


def render(package: PackageContents) -> dict[str, Content]:
    files = package.files(sources="src", weights="extras") | {
        "library.properties": _properties(package),
        "library.json": _for_platformio(package),
        f"src/{package.name}.h": package.render("library.h"),
        "examples/RunModel/RunModel.ino": package.render("RunModel.ino"),
    }
    return {f"{package.name}.zip": zipped({f"{package.name}/{name}": content for name, content in files.items()})}


def _properties(package: PackageContents) -> bytes:
    fields = {
        "name": package.name,
        "version": VERSION,
        "author": VENDOR,
        "maintainer": VENDOR,
        "sentence": package.summary,
        "paragraph": package.provenance,
        "category": "Data Processing",
        "url": _URL,
        "architectures": "*",
        "includes": f"{package.name}.h",
    }
    return "".join(f"{key}={value}\n" for key, value in fields.items()).encode()


def _for_platformio(package: PackageContents) -> bytes:
    fields = {
        "name": package.name,
        "version": VERSION,
        "description": f"{package.summary} {package.provenance}",
        "frameworks": "*",
        "platforms": "*",
        "headers": f"{package.name}.h",
        "build": {"flags": "-O2"},  # the build measured the program at this level
    }
    return json.dumps(fields, indent=2).encode() + b"\n"
