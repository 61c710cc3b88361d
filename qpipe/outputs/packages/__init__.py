"""Packs a standalone program for the tools that firmware is built with. Each package has a folder of its own."""

from collections.abc import Mapping

from qpipe.checks import Evidence
from qpipe.outputs.folder import Content
from qpipe.outputs.packages import arduino, cmsis_pack, zephyr
from qpipe.outputs.packages.contents import PackageContents

_FORMATS = {"zephyr": zephyr.render, "cmsis-pack": cmsis_pack.render, "arduino": arduino.render}


def render(evidence: Evidence, files: Mapping[str, Content]) -> dict[str, Content]:
    """Renders the packages that the spec's `outputs` ask for. `files` are those of the build's folder."""
    contents = PackageContents.of(evidence, files)
    return {
        f"{output}/{name}": content
        for output, package in _FORMATS.items()
        if output in evidence.spec.outputs
        for name, content in package(contents).items()
    }
