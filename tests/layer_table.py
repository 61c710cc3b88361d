"""What becomes of each layer of `torch.nn`. `python -m tests.layer_table` builds them, and writes the page."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import qpipe
from tests.support import ROOT, zoo, zoo_spec

PAGE = ROOT / "docs" / "reference" / "layers.md"
TARGETS = ("cortex-m55", "ethos-u55-128", "ethos-u85-256", "standalone")
SECTIONS = zoo("torch_layers").SECTIONS
HEAD = """\
# Layers

What a default build makes of each layer of `torch.nn`. `python -m tests.layer_table` builds them and writes this page.

| Word | Meaning |
|---|---|
| integer | No float kernel. On an NPU all of it is delegated, but for an embedding's lookup of codes on the U55. |
| float | It builds, and `cpu-fallback` warns of it |
| refused | The build fails, and says why |

The U65 is like the U55, and every Cortex-M like the M55, or under `runtime: standalone` like the last column.
[Fixes](../fixes.md#lowerings) has the functions that are lowered too, and what it costs.
"""


def outcomes(texts, target):
    """They are built side by side in one model, and in halves if that fails."""
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "layers.yaml")
        section = {"name": "cortex-m4", "runtime": target} if target == "standalone" else target
        spec.write_text(yaml.safe_dump(zoo_spec("torch_layers:several", section, args={"texts": texts})))
        try:
            report = qpipe.build(spec, out=Path(folder, "out"))
        except qpipe.StageError:
            report = None
    if report and report.passed:
        fallbacks = [finding for finding in report.findings if finding.check == "cpu-fallback"]
        modules = {".".join(x.module.split(".")[:2]) for y in fallbacks for x in (y.origin, *y.also)}
        assert all(module.startswith("layers.") for module in modules), fallbacks
        return ["float" if f"layers.{at}" in modules else "integer" for at in range(len(texts))]
    half = len(texts) // 2
    return outcomes(texts[:half], target) + outcomes(texts[half:], target) if half else ["refused"]


def rows(title, targets=TARGETS):
    texts = list(SECTIONS[title])
    cells = zip((f"`{text}`" for text in texts), *(outcomes(texts, target) for target in targets), strict=True)
    return [f"| {' | '.join(row)} |" for row in cells]


def section(title):
    head = f"| Layer | {' | '.join(TARGETS)} |"
    return "\n".join([f"## {title}", "", head, "|---" * (1 + len(TARGETS)) + "|", *rows(title), ""])


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        PAGE.write_text("\n".join([HEAD, *pool.map(section, SECTIONS)]))
