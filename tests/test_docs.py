"""The commands in the manual work as written."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.firmware.toolchain import output, run_on_the_host
from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("recipes/**/README.md")]


def follow(cli, page):
    """A block that starts with a file's name is that file, and one of text is from the last command's output.

    A comment may give an exit status and findings.
    """
    shutil.copytree(ROOT / "recipes", "recipes")
    commands, result = 0, None
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if named := re.match(r"(?:#|//) (\S+\.(yaml|py|c))\n", block):
            Path(named[1]).write_text(block)
        if language == "text":
            assert block in result.out
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            words, expected = shlex.split(line, comments=True), re.search(r"# exit (\d)(?:: (.*))?", line)
            if words[0] == "qpipe":
                result, commands = cli(*words[1:]), commands + 1
                assert result.status == (int(expected[1]) if expected else 0), f"{line}\n{result.out}{result.err}"
                assert all(f"[{check}]" in result.out for check in ((expected and expected[2]) or "").split()), (
                    result.out
                )
            elif words[0] in ("arm-none-eabi-gcc", "qemu-system-arm"):
                expanded = [name for word in words[1:] for name in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
                result = SimpleNamespace(out=output(words[0], *expanded))
            elif words[0] == "cd":
                os.chdir(words[1])
            elif words[0] in ("cp", "mkdir", "python"):
                subprocess.run([sys.executable if words[0] == "python" else words[0], *words[1:]], check=True)
            else:
                assert words[0] in ("make", "source", "pip"), f"{line} is not tested"
    assert commands


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "recipes/README.md"])
def test_commands(cli, page):
    follow(cli, page)


@pytest.mark.slow
def test_the_tutorials_main_classifies_under_both_runtimes(cli):
    follow(cli, "docs/tutorial.md")
    assert np.load("evaluation.npz")["label"][0] == 6
    assert run_on_the_host("main.c", Path("npu"), "digits") == "6\n"


def test_make_demo_builds_the_digits():
    planned = subprocess.run(["make", "--dry-run", "demo"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "qpipe build recipes/digits/digits.yaml" in planned


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
