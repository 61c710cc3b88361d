"""Checks the order in which `scheme: auto` tries precisions, on made-up rankings."""

import itertools
import random

import pytest

from qpipe.facts.precision import RankedLayer, RankingFacts, Widening
from qpipe.pipeline.tuner.candidates import Candidate, PrecisionCandidates
from qpipe.spec.quantizer_section import Override, Rule
from qpipe.spec.sections import Spec


def layer(name, weights, noise):
    widths = range(2, 9)
    return RankedLayer(
        rules=[Rule(module=name)],
        weights=weights,
        noise={bits: noise / 4**bits for bits in widths},
        bytes={bits: weights * bits // 8 for bits in widths},
    )


def candidates(layers, noises=None, fixed_noise=0, **quantizer):
    steps = [Widening(rules=[Rule(call=x)], noise=noises[x], tensors=at) for at, x in enumerate(noises or (), 1)]
    keys = {"model": {"source": "any:thing"}, "data": {"calibration": {"random": True}}}
    spec = Spec.model_validate({"qpipe": 1, "target": {"name": "ethos-u55-128"}, "quantizer": quantizer, **keys})
    return PrecisionCandidates(RankingFacts(layers=layers, widenings=steps, other_noise=fixed_noise), spec)


@pytest.mark.parametrize("seed", range(5))
def test_nothing_much_smaller_than_a_candidate_is_more_accurate(seed):
    draw = random.Random(seed)
    made = candidates([layer(str(at), draw.randrange(64, 9000), draw.lognormvariate(0, 2)) for at in range(3)])
    every = [Candidate(bits) for bits in itertools.product(range(2, 9), repeat=3)]
    assert (made.by_size[0].bits, made.by_size[-1].bits) == ((2, 2, 2), (8, 8, 8))
    assert made.by_size == sorted(made.by_size, key=made.bytes) == sorted(made.by_size, key=made.db)
    for candidate in made.by_size:
        assert all(made.db(x) <= made.db(candidate) for x in every if made.bytes(x) < 0.98 * made.bytes(candidate))


def test_the_noisiest_tensors_are_widened_until_the_rest_do_not_matter():
    noises = {"loud": 1e-2, "next": 1e-3, "faint": 1e-6}
    made = candidates([layer("head", 100, 1)], noises, 1e-3, overrides=[{"op": "add", "scheme": "float"}])
    assert [candidate.widened for candidate in made.widenings(Candidate((8,)))] == [0, 1, 2]
    assert made.precision(Candidate((5,), 2)).overrides == [
        Override(op="add", scheme="float"),
        Override(call="loud", scheme="a16w8"),
        Override(call="next", scheme="a16w8"),
        Override(module="head", weight_bits=5),
    ]
    uniform = made.precision(made.uniform(Candidate((8,), 2)))
    assert (uniform.scheme, uniform.overrides) == ("a16w8", [Override(op="add", scheme="float")])


def test_a_16_bit_tensor_takes_the_place_of_more_bits_only_where_it_is_cheaper():
    made = candidates([layer("head", 40_000, 1)], {"loud": 1e-3})
    path = made.with_wide_tensors(made.by_size)
    assert path == sorted(path, key=made.bytes) == sorted(path, key=made.db)
    assert (Candidate((2,)) in path, Candidate((8,)) in path, Candidate((8,), 1) in path) == (True, False, True)
