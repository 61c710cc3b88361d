"""A delegate that runs its command stream on the interpreter."""

from torch import Tensor

from qpipe.npu import Interpreter
from qpipe.worker.backends.tosa.delegate import memory


def call(interpreter: Interpreter, values: list[Tensor]) -> None:
    blob, memories = interpreter.blob, list(map(memory, values))
    given, declared = [x.size for x in memories], [slot.bytes for slot in (*blob.inputs, *blob.outputs)]
    if given != declared:
        raise ValueError(f"a delegate gets tensors of {given} bytes, and its blob has {declared}")
    results = interpreter.run([x[None] for x in memories[: len(blob.inputs)]])
    for output, (result,) in zip(memories[len(blob.inputs) :], results, strict=True):
        output[:] = result
