from qpipe.facts import Facts
class SweepResult(Facts): pass
