from qpipe.checks import Check, Evidence, Finding, Skip
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import RunFacts
from qpipe.facts.operators import plain_name
from qpipe.facts.program import ProgramFacts
from qpipe.spec.targets import Target

PLAIN = Target("plain-board", "plain-board", "old_worker:Plain", schemes=(), delegates=False)
QUANTIZING = Target("big-board", "big-board", "old_worker:Quantizing", ("a8w8",), ("float",), (), True, True)


class Small(Check):
    """The program has few instructions."""

    name = "small"
    most: int = 100

    def run(self, evidence: Evidence):
        if evidence.target.kind.npu or evidence.target.core or not evidence[RunFacts].outputs:
            raise Skip("it is for the boards")
        steps = evidence[ProgramFacts].main.instructions
        if len(steps) > self.most and evidence[LowerFacts].placements:
            message = f"{plain_name(steps[-1].op)} is one instruction too many"
            yield Finding(message=message, hint="use fewer", origin=evidence.origin(steps[-1]))
