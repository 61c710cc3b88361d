"""Records what each fed input holds before the first call, so that firmware starts where verification did."""

from pathlib import Path

from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import FeedFacts
from qpipe.jobs import Feeds
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import raw


def run(job: Feeds, out: Path) -> FeedFacts:
    ports = job.lower.facts(LowerFacts)
    first = interface.encode(Series(job.samples.folder / "inputs")[0], ports.inputs)

    def start(place: int) -> str:
        return raw.repeating_unit(first[place].numpy().tobytes(), [first[place].itemsize]).hex()

    return FeedFacts(starts={place: start(place) for place in ports.feeds.values()})
