from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, qdq, rewrite, state
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder, Constants


class IntegerState(Fix):
    """Keeps a mutable buffer quantized between calls.

    ExecuTorch keeps it in float, so each call quantizes it and dequantizes it again on the CPU, and it takes four times
    the RAM. This applies where it changes no result: all that is written to the buffer has one scale and zero point, or
    all its readers quantize it alike.
    """

    name = "integer-state"
    kind = "optimization"
    point = "coded"
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        constants = Constants(module)
        for name, writes in state.writes(module).items():
            reads = state.buffers(module)[name].reads
            if not graphs.is_float(reads[0]):
                continue
            initial, values = graphs.attribute(module, reads[0]), list(map(state.written, writes))
            stored = [initial, *(constants[x] for x in values if x in constants)]
            readers = [user for read in reads for user in _readers(read)]
            codes = _only_one(readers) or _of_writers([x for x in values if x not in constants], stored)
            if not codes:
                yield Declined(writes[0], "it is neither written nor read with one encoding")
                continue
            yield next((value for value in values if value not in constants), writes[0])
            owner, _, field = name.rpartition(".")
            module.get_submodule(owner).register_buffer(field, codes.encode(initial))
            for write in writes:
                write.update_arg(1, _encoded(state.written(write), codes, Builder(write), constants))
            rewrite.refresh_values(module, reads)
            for read in reads:
                _decode(read, codes)


def _readers(read: Node) -> list[Node]:
    return [user for user in read.users if not (graphs.mutates(user) and user.args[0] is read)]


def _only_one(conversions: list[Node]) -> Encoding | None:
    found = {qdq.encoding(x) if qdq.has_encoding(x) else None for x in conversions}
    return found.pop() if len(found) == 1 else None


def _of_writers(values: list[Node], stored: list[Tensor]) -> Encoding | None:
    """Gives the one encoding of all that is written, if it can also represent the buffer's constant values."""
    codes = _only_one(values)
    fits = codes and all((codes.decode(codes.encode(x)) - x).abs().le(codes.scale).all() for x in stored)
    return codes if fits else None


def _encoded(value: Node, codes: Encoding, build: Builder, constants: Constants) -> Node:
    if value in constants:
        return build.parameter(codes.encode(constants[value]))  # a buffer would need `state-copy`
    if qdq.has_encoding(value) and qdq.encoding(value) == codes:
        return graphs.source(value)
    return build.quantize(value, codes)


def _decode(read: Node, codes: Encoding) -> None:
    """What reads the buffer after a write gets the written codes themselves, which keeps a partition whole."""
    source = read if read.op == "get_attr" else state.written(read)
    for user in _readers(read):
        if qdq.has_encoding(user) and qdq.encoding(user) == codes:
            user.replace_all_uses_with(source)
            user.graph.erase_node(user)
        else:
            user.replace_input_with(read, Builder(user).dequantize(source, codes))
