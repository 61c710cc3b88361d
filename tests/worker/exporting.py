"""Run the export step in this process, on a model that is given as text."""

import sys
from pathlib import Path
from textwrap import dedent, indent
from unittest import mock

import yaml

from qpipe import jobs
from qpipe.pipeline import project
from qpipe.worker.ir import graphs
from qpipe.worker.steps import export

HEAD = "import collections, dataclasses, itertools, logging, random, time, numpy as np, torch\nfrom torch import nn\n"
PARTS = "self.layer = nn.Linear(4, 4)\nself.register_buffer('kept', torch.zeros(1, 4))"
FRAME = [{"shape": [1, 4]}]


def write(init="", forward="return self.layer(x)", top="", more="", seed="torch.manual_seed(1)", **keys):
    """A spec for `Net`, which has a `layer` and the buffer `kept`. `more` is the rest of the class."""
    init = f"super().__init__()\n{seed}\n{PARTS}\n{dedent(init)}"
    body = f"def __init__(self):\n{indent(init, '    ')}\ndef forward(self, x):\n{indent(dedent(forward), '    ')}\n"
    Path("net.py").write_text(f"{HEAD}{dedent(top)}\nclass Net(nn.Module):\n{indent(body + dedent(more), '    ')}\n")
    spec = {
        "qpipe": 1,
        "model": {"source": "net.py:Net", "inputs": FRAME} | keys.pop("model", {}),
        "target": "portable",
    }
    Path("spec.yaml").write_text(yaml.safe_dump(spec | keys))
    return Path("spec.yaml").absolute()


def exported(*arguments, **keys):
    """The facts, and the graph as later steps load it."""
    spec = project.load(write(*arguments, **keys)).spec
    methods = [jobs.Entry(name=name, inputs=method.inputs) for name, method in spec.methods.items()]
    (out := Path("exported").absolute()).mkdir(exist_ok=True)
    sys.modules.pop("net", None)
    with mock.patch.multiple(sys, path=list(sys.path), argv=[], dont_write_bytecode=True):
        facts = export.run(jobs.Export(model=spec.model, methods=methods, feeds=spec.ports.feeds, seed=spec.seed), out)
    return facts, graphs.unlift(graphs.load(jobs.Artifact(out, "")))


def fresh():
    """A new instance of the model that was last exported."""
    return sys.modules["net"].Net().eval()
