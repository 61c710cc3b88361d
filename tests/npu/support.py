"""Real Vela and the real reference model, on graphs that tests write."""

from pathlib import Path

from qpipe.fixes import Context
from qpipe.fixes.catalog import catalog
from qpipe.jobs import Selection
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.comparison import Expectation
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation
from qpipe.worker.backends.ethos_u.vela.compiler import Vela
from qpipe.worker.backends.ethos_u.vela.trials import VelaTrials
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from tests.zoo.random_tosa import vela_flags
from tests.zoo.tosa_layers import Layers

U55, U65, U85 = "ethos-u55-128", "ethos-u65-512", "ethos-u85-256"
VELA_FIXES = [name for name, fix in catalog().items() if fix.point == "vela"]


def graph_of(write, **options):
    return (layers := Layers(**options)).graph(write(layers))


def trials(graph, flags):
    cases = comparison.completed(graph.serialized(), comparison.random_cases(graph.main, 4))
    return VelaTrials(Vela(flags, Path()), Expectation.stacked(graph, cases))


def compiled(graph, target, *settings):
    """The stream, and a function that tells what is wrong with it, or with an edit of it."""
    asked = trials(graph, vela_flags(target, *settings))
    assert len(asked.expected)
    return asked.compile([]), lambda stream: comparison.fault(stream, graph.main, asked.expected)


def manager(names, *traits):
    selection = Selection(references=[fix.reference for fix in catalog().values() if fix.name in names])
    return PassManager(loading.load(selection), Context(frozenset({"ethos-u", *traits})))


def repaired(asked, target, names=VELA_FIXES):
    compilation = Compilation(asked, asked.serialized([]), lambda: asked.compile([]))
    manager(names, "u85" if "u85" in target else "u55").run("vela", compilation)
    compilation.verify()
    return compilation
