"""Real Vela and the real reference model, on graphs that tests write."""

import importlib
from pathlib import Path

from qpipe.fixes.catalog import catalog
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.comparison import Expectation
from qpipe.worker.backends.ethos_u.vela.compiler import Vela
from qpipe.worker.backends.ethos_u.vela.repair import repair
from qpipe.worker.backends.ethos_u.vela.trials import Trials
from tests.zoo.random_tosa import vela_flags
from tests.zoo.tosa_layers import Layers

U55, U65, U85 = "ethos-u55-128", "ethos-u65-512", "ethos-u85-256"
VELA_FIXES = [name for name, fix in catalog().items() if fix.point == "vela"]


def graph_of(write, **options):
    return (layers := Layers(**options)).graph(write(layers))


def trials(graph, flags):
    cases = comparison.completed(graph.serialized(), comparison.random_cases(graph.main, 4))
    return Trials(Vela(flags, Path()), Expectation.stacked(graph, cases))


def compiled(graph, target, *settings):
    """The stream, and a function that tells what is wrong with it, or with an edit of it."""
    asked = trials(graph, vela_flags(target, *settings))
    assert len(asked.expected)
    return asked.compile([]), lambda stream: comparison.fault(stream, graph.main, asked.expected)


def repaired(asked, target, names=VELA_FIXES):
    traits = {"ethos-u", "u85" if "u85" in target else "u55"}
    references = (catalog()[name].reference.split(":") for name in names if traits & set(catalog()[name].targets))
    fixes = [getattr(importlib.import_module(module), name)() for module, name in references]
    return repair(asked, asked.serialized([]), lambda: asked.compile([]), fixes)
