"""Lays a program out as a Zephyr module."""

from qpipe.outputs.folder import Content
from qpipe.outputs.packages.contents import PackageContents


def render(package: PackageContents) -> dict[str, Content]:
    return package.files(sources="src", weights="weights") | {
        "zephyr/module.yml": package.render("module.yml"),
        "Kconfig": package.render("Kconfig"),
        "CMakeLists.txt": package.render("CMakeLists.txt"),
    }
