from collections.abc import Iterable

from qpipe.fixes import Context
from qpipe.worker.backends.ethos_u.vela import rewrites
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation
from qpipe.worker.backends.ethos_u.vela.rewrites import Rewrite
from qpipe.worker.backends.ethos_u.vela.sites import VelaFix
from qpipe.worker.backends.ethos_u.vela.trials import VelaTrials
from qpipe.worker.backends.tosa.neighbours import upstream

_LAYERS = 4
"""The search goes so many layers back from the first wrong one."""


class EquivalentForm(VelaFix):
    """Searches for an equivalent graph that Vela gets right, when no other fix has made the command stream exact.

    It halves the graph until it has the layer with which the stream goes wrong. On that layer and those just before it,
    it tries rewrites that give the same result, the cheapest first: a clamp that limits nothing or a copy on an
    operand, padding done apart, or a few output channels at a time. It keeps the first that is exact, and goes on to
    the next wrong layer. If none is, `npu-mismatch` fails the build.
    """

    name = "equivalent-form"
    after = ("widening-rescale",)  # it is the last resort, after every fix that has a pattern

    def apply(self, compilation: Compilation, context: Context) -> Iterable[str]:
        settled = compilation.rewrites
        if compilation.was_wrong and (found := self._search(compilation.trials, settled)):
            compilation.repairs[self.name] = found
        return ()

    def _search(self, trials: VelaTrials, settled: list[Rewrite]) -> list[Rewrite]:
        found: list[Rewrite] = []
        layer = None
        while not trials.is_exact(so_far := [*settled, *found]):
            if not (layer := trials.first_wrong_layer(so_far, after=layer)):
                return []
            part, near = trials.up_to(layer), upstream(trials.block, [layer], _LAYERS)
            cures = (x for x in rewrites.around(trials.block, near) if trials.is_exact([*so_far, x], part))
            if not (cure := next(cures, None)):
                return []
            found.append(cure)
        for rewrite in found[:-1]:  # cutting the graph can itself provoke a fault, which the whole does not have
            if trials.is_exact([*settled, *(others := [x for x in found if x is not rewrite])]):
                found = others
        return found
