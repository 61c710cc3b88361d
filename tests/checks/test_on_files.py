"""`qpipe check`, on files from several releases and on good programs that have been edited."""

import copy
import dataclasses
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import qpipe
from tests.support import PTE, finding, fired, slow, status, table

CONVNET, ETHOS = PTE / "convnet_m4_1.6.0_ok.pte", PTE / "iocluster_cat_1.3.1_ok.pte"


@pytest.mark.parametrize("row", table(PTE / "files.tsv"), ids=lambda row: f"{row['file']}@{row['target']}")
def test_known_file(row):
    data = (PTE / row["file"]).with_suffix(".npz")
    result = qpipe.check(PTE / row["file"], row["target"], data=data if data.exists() else None)
    assert status(result, row["check"]) == ("failed" if row["faulty"] == "yes" else "passed")
    assert result.passed == (row["faulty"] == "no") or fired(result, "error") == {"cpu-fallback"}


def test_checks_that_need_the_model_are_listed_as_skipped(cli):
    result = cli("check", CONVNET, "--target", "Cortex-M4", "--json")
    skipped = {check["name"]: check["reason"] for check in result.json["checks"] if check["status"] == "skipped"}
    assert (result.status, result.json["status"], result.json["findings"]) == (0, "passed", [])
    assert skipped["lowering-mismatch"] == skipped["io-contract"] == "it needs the source model"


def edited(source, edit, in_second_method=False):
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    file = deserialize_pte_binary(source.read_bytes())
    plans = file.program.execution_plan
    if in_second_method:
        plans.insert(1, dataclasses.replace(copy.deepcopy(plans[0]), name="second"))
    plan = plans[1 if in_second_method else 0]
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    edit(file.program, calls, lambda call, position: plan.values[calls[call].args[position]].val)
    Path("edited.pte").write_bytes(bytes(serialize_pte_binary(file)))
    return Path("edited.pte")


# The convnet's calls are: quantize, convolution, depthwise convolution, average pool, dequantize.
def output_over_input(program, calls, argument):
    argument(2, -1).allocation_info = argument(2, 0).allocation_info


def scratch_over_input(program, calls, argument):
    argument(1, -3).allocation_info = argument(1, 0).allocation_info


def short_arena(program, calls, argument):
    program.execution_plan[0].non_const_buffer_sizes[1] -= 32


def contiguous_convolution(program, calls, argument):
    argument(1, -1).dim_order = [0, 1, 2, 3]


def batch_of_two(program, calls, argument):
    argument(2, 0).sizes[0] = 2


def wide_weights(program, calls, argument):
    argument(1, 2).scalar_type = type(argument(1, 2).scalar_type).CHAR


def dropped_argument(program, calls, argument):
    del calls[2].args[0]


def smaller_output(program, calls, argument):
    argument(2, -1).sizes[-1] -= 1


def offset_past_scratch(program, calls, argument):
    blob = bytearray(program.backend_delegate_data[0].data)
    struct.pack_into("<i", blob, blob.index(b"outputs\0") + 32 + 4 + 7 * 4, 1 << 20)
    program.backend_delegate_data[0].data = bytes(blob)


def cut_blob(program, calls, argument):
    program.backend_delegate_data[0].data = program.backend_delegate_data[0].data[:100]


@pytest.mark.parametrize(
    ("source", "edit", "check", "text"),
    [
        (CONVNET, output_over_input, "memory-plan", "overlaps"),
        (CONVNET, scratch_over_input, "memory-plan", "the scratch of quantized_conv2d"),
        (CONVNET, short_arena, "memory-plan", "leaves arena 1"),
        (CONVNET, contiguous_convolution, "layout", "assumes [0, 2, 3, 1]"),
        (CONVNET, batch_of_two, "isa-contract", "a batch of 2"),
        (CONVNET, wide_weights, "isa-contract", "gets int8 for bias"),
        (ETHOS, dropped_argument, "delegate-boundary", "2 arguments, and its blob has 3"),
        (ETHOS, smaller_output, "delegate-boundary", "the blob has shape"),
        (ETHOS, offset_past_scratch, "delegate-boundary", "leaves the scratch memory"),
        (ETHOS, cut_blob, "delegate-boundary", "damaged"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_edited_program(source, edit, check, text):
    target = "cortex-m4" if source == CONVNET else "ethos-u55-128"
    assert status(qpipe.check(source, target), check) == "passed"
    result = qpipe.check(edited(source, edit), target)
    assert any(text in found.message for found in result.findings if found.check == check)


@pytest.mark.parametrize(
    ("source", "edit", "check"),
    [
        (CONVNET, output_over_input, "memory-plan"),
        (CONVNET, contiguous_convolution, "layout"),
        (CONVNET, batch_of_two, "isa-contract"),
        (ETHOS, smaller_output, "delegate-boundary"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_the_second_method(source, edit, check):
    result = qpipe.check(edited(source, edit, True), "cortex-m4" if source == CONVNET else "ethos-u55-128")
    assert {found.method for found in result.findings if found.check == check} == {"second"}
    assert finding(result, check).message.startswith("in second, ")


@pytest.mark.slow
def test_a_view_in_another_order_is_a_lost_copy(build):
    def reorder_the_view(program, calls, argument):
        values = [value.val for value in program.execution_plan[0].values]
        next(x for x in values if getattr(x, "sizes", None) == [2, 16]).dim_order = [1, 0]

    good = Path(build("cases:relu_after_view").pte.path)
    assert "as a view of" in finding(qpipe.check(edited(good, reorder_the_view), "cortex-m55"), "layout").message


@pytest.mark.parametrize(
    ("file", "target", "check", "text"),
    [
        (ETHOS, "ethos-u55-256", "isa-contract", "compiled for ethos-u55-128"),
        (ETHOS, "ethos-u85-128", "isa-contract", "compiled for ethos-u55-128"),
        (ETHOS, "cortex-m55", "missing-kernels", "delegates to EthosUBackend"),
        (PTE / "linear_dsp_1.6.0_ok.pte", "cortex-m55", "isa-contract", "no kernel_sum"),
    ],
)
def test_another_target(file, target, check, text):
    assert text in finding(qpipe.check(file, target), check).message


def test_data_with_other_names_is_an_error():
    np.savez("data.npz", x=np.zeros((2, 2)))
    with pytest.raises(qpipe.UsageError, match="has no input_0"):
        qpipe.check(PTE / "softmax_1.1.0_ok.pte", "cortex-m55", data="data.npz")


@pytest.mark.parametrize("command", [["inspect"], ["check", "--target", "cortex-m4"]])
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"not a program",
        b"\0\0\0\0TFL3" + bytes(64),
        CONVNET.read_bytes()[:-40],
        ETHOS.read_bytes()[:1000],
        b"\xff\xff\xff\x7fET12" + bytes(64),
    ],
    ids=["empty", "text", "tflite", "short segment", "short flatbuffer", "bad root"],
)
def test_a_bad_file_gets_one_line_and_exit_2(cli, command, content):
    Path("bad.pte").write_bytes(content)
    result = cli(*command, "bad.pte")
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: bad.pte is ")
    assert result.err.count("\n") == 1


@pytest.mark.slow
def test_corrupted_bytes_never_crash_the_audit(cli):
    rng = random.Random(0)
    for _ in range(40):
        data = bytearray(CONVNET.read_bytes())
        for _ in range(4):
            data[rng.randrange(40, 2600)] = rng.randrange(256)
        Path("bad.pte").write_bytes(data)
        assert cli("check", "bad.pte", "--target", "cortex-m4").status in (0, 1, 2)


def numbers_and_lists(owner):
    """Each of them in a program, as its owner and its key there."""
    for key, value in vars(owner).items() if dataclasses.is_dataclass(owner) else enumerate(owner):
        if type(value) is int or (isinstance(value, list) and value):
            yield owner, key, value
        if dataclasses.is_dataclass(value) or isinstance(value, list):
            yield from numbers_and_lists(value)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
def test_a_program_with_one_wrong_field_is_judged_or_refused(cli, seed):
    rng = random.Random(seed)

    def mutate(program, *_):
        owner, key, old = rng.choice(list(numbers_and_lists(program.execution_plan[0])))
        new = rng.choice([0, 1, 3, 7, old + 1] if isinstance(old, int) else [[], old[1:], [*old, old[-1]]])
        owner.__setitem__(key, new) if isinstance(owner, list) else setattr(owner, key, new)

    for _ in range(15):
        file = edited(rng.choice([CONVNET, PTE / "relucat_m55_1.6.0_ok.pte"]), mutate)
        result = cli("check", file, "--target", "cortex-m4")
        assert result.status in (0, 1, 2), result.err


@pytest.mark.parametrize("order", [[0, 1, 2, 7], [0, 1, 1, 2], [0, 1]])
def test_an_invalid_dim_order(cli, order):
    file = edited(CONVNET, lambda _, __, argument: setattr(argument(1, -1), "dim_order", order))
    result = cli("check", file, "--target", "cortex-m4")
    assert (result.status, f"in dim order {order}" in result.err) == (2, True)


def test_an_argument_of_another_type_is_an_unknown_signature():
    def number_for_input(program, calls, argument):
        calls[1].args[0] = calls[1].args[6]

    result = qpipe.check(edited(CONVNET, number_for_input), "cortex-m4")
    assert status(result, "layout") == status(result, "isa-contract") == "skipped"


def test_inspect(cli):
    text, (method,) = cli("inspect", CONVNET).out, cli("inspect", ETHOS, "--json").json["methods"]
    assert "channels-last" in text
    assert "cortex_m::quantized_depthwise_conv2d.out" in text
    assert (method["name"], method["delegates"][0]["npu"], method["inputs"][0]["dtype"]) == (
        "forward",
        "ethos-u55-128",
        "float32",
    )
