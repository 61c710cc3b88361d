"""Packs a program as a CMSIS-Pack with one software component."""

from pathlib import PurePath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from qpipe.outputs.folder import Content
from qpipe.outputs.packages.archive import zipped
from qpipe.outputs.packages.contents import VENDOR, VERSION, PackageContents

_CLASS = "Machine Learning"
_CATEGORIES = {".c": "sourceC", ".h": "header"}
_SCHEMA = {
    "schemaVersion": "1.7.7",
    "xmlns:xs": "http://www.w3.org/2001/XMLSchema-instance",
    "xs:noNamespaceSchemaLocation": "PACK.xsd",
}


def render(package: PackageContents) -> dict[str, Content]:
    files, name = package.files(sources="src", weights="weights"), f"{VENDOR}.{package.model}"
    return {f"{name}.{VERSION}.pack": zipped(files | {f"{name}.pdsc": _description(package, list(files))})}


def _description(package: PackageContents, files: list[str]) -> bytes:
    root = Element("package", _SCHEMA)
    # An empty URL says that no server has updates.
    for tag, text in {"vendor": VENDOR, "name": package.model, "description": package.summary, "url": ""}.items():
        SubElement(root, tag).text = text
    SubElement(SubElement(root, "releases"), "release", version=VERSION).text = package.provenance

    condition = SubElement(SubElement(root, "conditions"), "condition", id=package.name)
    SubElement(condition, "require", Dendian="Little-endian")
    if package.firmware.needs_driver:
        SubElement(condition, "require", Cclass=_CLASS, Cgroup="NPU Support", Csub="Ethos-U Driver")

    identity = {"Cclass": _CLASS, "Cgroup": package.name, "Cversion": VERSION}
    component = SubElement(SubElement(root, "components"), "component", identity, condition=package.name)
    SubElement(component, "description").text = package.summary
    SubElement(component, "RTE_Components_h").text = f"#define RTE_{package.name.upper()}"
    listed = SubElement(component, "files")
    for name in files:
        SubElement(listed, "file", category=_CATEGORIES.get(PurePath(name).suffix, "other"), name=name)

    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'.encode()
