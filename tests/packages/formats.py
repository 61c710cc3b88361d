"""Reads each kind of package as its tools do, and asserts the rules of its format."""

import json
import re
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import yaml

from tests.firmware.toolchain import output

HERE = Path(__file__).parent
SEMVER = r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)"


@dataclass
class Unpacked:
    name: str
    root: Path
    sources: list[Path]
    includes: set[Path]

    @property
    def arguments(self):
        return [*(f"-I{folder}" for folder in self.includes), *self.sources]


def unzipped(file, folder):
    with zipfile.ZipFile(file) as archive:
        assert archive.testzip() is None
        assert all(re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", name, re.ASCII) for name in archive.namelist())
        archive.extractall(folder)
    return Path(folder).absolute()


def zephyr(folder, into):
    root = shutil.copytree(folder / "zephyr", Path(into).absolute())
    module = yaml.safe_load((root / "zephyr" / "module.yml").read_text())
    assert set(module) == {"name", "build"} and set(module["build"]) == {"cmake", "kconfig"}
    assert re.fullmatch(r"[a-z]\w*", module["name"], re.ASCII)
    kconfig, _, help = (root / module["build"]["kconfig"]).read_text().partition("\thelp\n")
    statement = rf'#.*|config {module["name"].upper()}|\t(#.*|bool "[^"$\\]+"|(depends on|select|imply) [A-Zif_ !|]+)|'
    assert all(re.fullmatch(statement, line) for line in kconfig.splitlines())
    assert re.fullmatch(r"(\t  .+\n)+", help)
    script = (root / module["build"]["cmake"] / "CMakeLists.txt").read_text()
    assert f"if(CONFIG_{module['name'].upper()})" in script
    return Unpacked(module["name"], root, [root / x for x in re.findall(r'"(.+\.c)"', script)], {root / "src"})


def build_modules(modules, app, flags):
    """Builds through the modules' own CMake, and gives the commands that ran."""
    Path("app").mkdir()
    Path("app/app.c").write_text(app)
    shutil.copy(HERE / "zephyr.cmake", "app/CMakeLists.txt")
    settings = {
        "CMAKE_SYSTEM_NAME": "Generic",
        "CMAKE_C_COMPILER": "arm-none-eabi-gcc",
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_C_FLAGS": " ".join(flags),
        "MODULES": ";".join(str(module.root) for module in modules),
    } | {f"CONFIG_{module.name.upper()}": "y" for module in modules}
    output("cmake", "-S", "app", "-B", "app/build", *(f"-D{key}={value}" for key, value in settings.items()))
    return output("cmake", "--build", "app/build", "--verbose")


def cmsis_pack(folder, into):
    (file,) = (folder / "cmsis-pack").iterdir()
    root = unzipped(file, into)
    (description,) = root.glob("*.pdsc")
    pack = ElementTree.parse(description).getroot()
    assert pack.tag == "package" and re.fullmatch(SEMVER, pack.get("schemaVersion"))
    assert {"vendor", "name", "description", "url", "releases"} <= {child.tag for child in pack}
    vendor, name, release = pack.findtext("vendor"), pack.findtext("name"), pack.find("releases/release")
    assert re.fullmatch(r"[\w-]+\.[\w-]+", f"{vendor}.{name}", re.ASCII)
    assert release.text and re.fullmatch(SEMVER, release.get("version"))
    assert (description.name, file.name) == (f"{vendor}.{name}.pdsc", f"{vendor}.{name}.{release.get('version')}.pack")
    assert all(0 < len(x.text) <= 128 and x.text.isascii() for x in pack.iter("description"))

    (component,) = pack.findall("components/component")
    assert all(re.fullmatch(r"[A-Za-z0-9][\w +()/.-]{2,31}", component.get(x), re.ASCII) for x in ("Cclass", "Cgroup"))
    assert re.fullmatch(SEMVER, component.get("Cversion"))
    assert [component.get("condition")] == [x.get("id") for x in pack.iter("condition")]
    files = {root / x.get("name"): x.get("category") for x in component.iter("file")}
    assert {*files, description} == {x for x in root.rglob("*") if x.is_file()}
    assert all(category == {".c": "sourceC", ".h": "header"}.get(x.suffix, "other") for x, category in files.items())
    sources, headers = ([x for x in files if files[x] == category] for category in ("sourceC", "header"))
    return Unpacked(component.get("Cgroup"), root, sources, {header.parent for header in headers})


def arduino(folder, into):
    (file,) = (folder / "arduino").iterdir()
    (root,) = unzipped(file, into).iterdir()
    fields = dict(line.split("=", 1) for line in (root / "library.properties").read_text().splitlines())
    required = "name", "version", "author", "maintainer", "sentence", "paragraph", "url", "category", "architectures"
    assert all(fields[key] for key in required)
    assert re.fullmatch(r"(?!arduino)[a-z][\w.-]{0,62}", fields["name"], re.ASCII) and root.name == fields["name"]
    assert re.fullmatch(SEMVER, fields["version"]) and fields["url"].startswith("https://")
    assert fields["includes"] == f"{root.name}.h" and (root / "src" / fields["includes"]).is_file()
    assert {x.name for x in root.iterdir() if x.is_dir()} <= {"src", "examples", "extras"}
    (sketch,) = root.rglob("*.ino")
    assert sketch == root / "examples" / sketch.stem / sketch.name
    for_platformio = json.loads((root / "library.json").read_text())
    assert [for_platformio[key] for key in ("name", "version")] == [fields["name"], fields["version"]]
    assert 0 < len(for_platformio["description"]) <= 255
    return Unpacked(fields["name"], root, sorted(root.glob("src/**/*.c")), {root / "src"})


def sketch_arguments(library):
    """Compiles the example as Arduino does: as C++11, behind the core's header."""
    sketch = next(library.root.rglob("*.ino"))
    return ["-std=gnu++11", "-include", HERE / "Arduino.h", f"-I{library.root / 'src'}", "-c", "-x", "c++", sketch]


FORMATS = {"zephyr": zephyr, "cmsis-pack": cmsis_pack, "arduino": arduino}
