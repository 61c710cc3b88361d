"""Measures how far each rewrite of the float graph moves its results."""

import shutil
import tempfile
from pathlib import Path

from torch.fx import GraphModule

from qpipe.facts.model import Drift
from qpipe.worker.analysis import choices, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.quantize import observers
from qpipe.worker.quantize.simulation import Samples


class DriftMeter:
    """Keeps the graph's results on all samples in the job's scratch folder."""

    def __init__(self, module: GraphModule, samples: Samples) -> None:
        self._samples = samples
        self._results = self._run(module)

    def run_float_passes(self, passes: PassManager, module: GraphModule) -> list[Drift]:
        return [Drift(fix=x.name, exact=x.fix.exact, sqnr_db=self.db(module)) for x in passes.each("float", module)]

    def db(self, module: GraphModule) -> float:
        """Gives the SQNR of the worst output, against the graph as it last was."""
        before, self._results = self._results, self._run(module)
        sqnr = min(scoring.rewrite_sqnr(before, self._results))
        shutil.rmtree(before.folder)
        return sqnr

    def _run(self, module: GraphModule) -> Series:
        results = eager.run(choices.with_scores(observers.bypassed(eager.fork(module))), self._samples())
        return Series.write(Path(tempfile.mkdtemp()) / "results", results)
