"""Compiles and links a program's C for a core, as a user's firmware would."""

import io
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from qpipe.errors import Interruption, StageError, ToolError
from qpipe.host import clang
from qpipe.worker.backends.standalone.device.cpus import Cpu
from qpipe.worker.runtime.machine import HEADERS

_HERE = Path(__file__).parent
_FROM_MUSL = {
    "erff": ("erff",),
    "powf": ("powf", "powf_data", "exp2f_data", *(f"__math_{x}f" for x in ("invalid", "oflow", "uflow", "xflow"))),
    "expm1f": ("expm1f",),
}
"""Zig's support library has the rest of libm. For these, it ships musl's source."""


@dataclass(frozen=True)
class Segment:
    address: int
    size: int
    data: bytes = b""
    """The rest of it is zeros."""


@dataclass(frozen=True)
class Image:
    """Holds linked firmware. It has no start-up code, so its sizes are those over an empty program."""

    code: Segment
    constants: Segment
    data: Segment
    arena: Segment
    symbols: dict[str, int]
    elf: bytes
    flash_bytes: int

    @classmethod
    def read(cls, elf: bytes) -> "Image":
        file = ELFFile(io.BytesIO(elf))

        def segment(name: str) -> Segment:
            if not (section := file.get_section_by_name(name)):
                return Segment(0, 0)
            data = section.data() if section["sh_type"] == "SHT_PROGBITS" else b""
            return Segment(section["sh_addr"], section["sh_size"], data.rstrip(b"\0"))

        code, constants, data, arena = map(segment, (".text", ".rodata", ".data", ".arena"))
        symbols = _symbols(file)
        own_code = code.size - (symbols["harness_end"] - symbols["harness_start"])
        return cls(code, constants, data, arena, symbols, elf, own_code + constants.size + len(data.data))


def link(
    sources: Sequence[str | Path],
    cpu: Cpu,
    compiler: str | None,
    roots: Iterable[str],
    symbol: str,
    flags: Sequence[str] = (),
) -> Image:
    """Links what the functions in `roots` need. Without a `compiler`, it uses the clang that qpipe installs."""
    prefix = symbol.upper()
    sections = f'-D{prefix}_ARENA_SECTION=".arena"', f'-D{prefix}_WEIGHTS_SECTION=".rodata.weights"'
    with tempfile.TemporaryDirectory() as name:
        folder, roots = Path(name), list(roots)
        (folder / "link.ld").write_text(f"EXTERN({' '.join(roots)})\n{(_HERE / 'firmware.ld').read_text()}")
        inputs = ["-Wl,-T,link.ld", "-Wl,--gc-sections", f"-Wl,-e,{roots[0]}", "-o", "firmware.elf"]
        if not cpu.unicorn:
            _clang(cpu, folder, _HERE / "monitor.c", "-fno-builtin", "-fno-vectorize", "-fno-slp-vectorize")
        if compiler:
            words = *cpu.flags, *clang.C_FLAGS, *flags, *sections, "-nostartfiles", *sources, *_objects(folder)
            _users_compiler([compiler, *words, *inputs, "-lm"], folder)
        else:
            _clang(cpu, folder, *sources, *flags, *sections)
            _link_with_zig(cpu, folder, inputs)
        return Image.read((folder / "firmware.elf").read_bytes())


def _users_compiler(command: list[object], folder: Path) -> None:
    try:
        clang.run(command, folder)
    except Interruption:
        raise
    except StageError as error:
        hint = "it has to be a GCC for Arm that knows this core and has a C library, such as arm-none-eabi-gcc"
        raise ToolError(error.message, hint=hint, key=("firmware", "compiler")) from None


def _clang(cpu: Cpu, folder: Path, *words: object) -> None:
    # With GNU's ABI it calls memcpy, and not the __aeabi_ variants.
    target = f"--target=thumb-none-{cpu.abi}", "-meabi", "gnu", "-fomit-frame-pointer", *cpu.flags
    clang.run([*clang.command(*target, *clang.C_FLAGS, "-c"), *words, "-idirafter", HEADERS], folder)


def _link_with_zig(cpu: Cpu, folder: Path, inputs: list[str]) -> None:
    """Links a library only if the objects need it, since its first use takes seconds."""
    (support := folder / "support").mkdir()
    needed = _undefined(folder)
    _clang(cpu, support, _HERE / "string.c", *([_HERE / "tanhf.c"] if "tanhf" in needed else []), "-fno-builtin")
    if files := [x for name in sorted(_undefined(folder) & _FROM_MUSL.keys()) for x in _FROM_MUSL[name]]:
        libc = clang.home() / "lib" / "libc"
        folders = "src/include", "src/internal", "arch/arm", "arch/generic", "include", "../include/arm-linux-musl"
        headers = [f"-I{libc}/musl/{x}" for x in (*folders, "../include/generic-musl")]
        _clang(cpu, support, *(libc / "musl" / "src" / "math" / f"{x}.c" for x in files), *headers, "-w")
    target = "-target", f"thumb-freestanding-{cpu.abi}", f"-mcpu={cpu.library}"
    library = [] if _undefined(folder) else ["-rtlib=none"]
    clang.run([*clang.link_command(*target, *library), *_objects(folder), *inputs], folder)


def _objects(folder: Path) -> list[str]:
    return [f"./{file.relative_to(folder)}" for file in sorted(folder.rglob("*.o"))]


def _undefined(folder: Path) -> set[str]:
    """Finds what the objects call and do not define. Unwinding tables are discarded, with what they name."""
    wanted, defined = set[str](), set[str]()
    for name in _objects(folder):
        table = ELFFile(io.BytesIO((folder / name).read_bytes())).get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        for symbol in table.iter_symbols():
            (wanted if symbol["st_shndx"] == "SHN_UNDEF" else defined).add(symbol.name)
    return {name for name in wanted - defined if name and not name.startswith("__aeabi_unwind")}


def _symbols(file: ELFFile) -> dict[str, int]:
    table = file.get_section_by_name(".symtab")
    assert isinstance(table, SymbolTableSection)
    return {x.name: x["st_value"] for x in table.iter_symbols() if x["st_info"]["bind"] == "STB_GLOBAL"}
