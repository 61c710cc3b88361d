import functools
from abc import abstractmethod
from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.compilation import Site
from qpipe.worker.backends.tosa.graph import Block, Operator


class CopyFix(sites.SiteFix):
    """Keeps two operators apart with a copy of the tensor between them, where Vela would get the pair wrong."""

    def sites(self, block: Block) -> Iterator[Site]:
        return sites.edges(block, functools.partial(self.is_risky, block))

    @abstractmethod
    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool: ...
