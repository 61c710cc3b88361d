"""Sets up the calibrated graph for the steps that measure its layers one by one.

That graph is its own reference. The exported one will not do, since passes rescale the tensors between its layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch.fx import GraphModule, Node

from qpipe.facts.precision import RecoveryFacts
from qpipe.jobs import Experimenting
from qpipe.worker.analysis import losses
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.quantize import pixels, simulation
from qpipe.worker.quantize.recovery import stored
from qpipe.worker.quantize.simulation import Simulation
from qpipe.worker.steps.preparation import Preparation


@dataclass(frozen=True)
class SimulatedGraph:
    work: Preparation
    module: GraphModule
    rounded: Simulation
    floats: losses.Constants
    encodings: dict[Node, qdq.Encoding]
    """The keys are the tensors that get rounded."""

    @classmethod
    def of(cls, job: Experimenting, work: Preparation) -> Self:
        assert job.ranges
        module, weights = work.unfolded_graph(job.ranges, scores=True)
        encodings = {graphs.source(x): qdq.encoding(x) for x in eager.activation_quantizers(module)}
        simulation.fake_quantize(module)
        floats = losses.constants_by_call(Simulation(module, weights=False, activations=False))
        if job.recovery and job.recovery.facts(RecoveryFacts).layers:
            stored.restore(weights, job.recovery.folder)
        return cls(work, module, Simulation(module, weights=True, activations=True), floats, encodings)

    def experiments(self, series: Series) -> losses.Experiments:
        def samples() -> Iterator[eager.Sample]:
            for sample in series:
                yield eager.with_event(map(pixels.as_taken, sample, self.work.ports.inputs), eager.event_of(sample))

        return losses.Experiments(self.rounded, self.floats, list(samples()))
