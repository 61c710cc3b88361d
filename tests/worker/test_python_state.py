"""State that a module keeps outside its buffers is named if results depend on it, and only then."""

import pytest
import torch

import qpipe
from tests.support import finding
from tests.worker.exporting import FRAME, exported, fresh, write

KEEP = "    self.kept.copy_(x)\nreturn x - self.kept"
TICK = "self.n += 1\n"
STATEFUL = {
    "first call": ("cold", "self.cold = True", f"cold, self.cold = self.cold, False\nif cold:\n{KEEP}"),
    "first input": ("first", "", "if not hasattr(self, 'first'):\n    self.first = x.clone()\nreturn x - self.first"),
    "buffer made late": (
        "h",
        "self.register_buffer('h', None)",
        "self.h = x if self.h is None else self.h + x\nreturn self.h * 1",
    ),
    "long period": ("n", "self.n = 0", f"{TICK}if self.n % 86_413 == 86_000:\n{KEEP}"),
    "one moment": ("n", "self.n, self.rate = 0, 16_000", f"{TICK}if self.n == self.rate * 60:\n{KEEP}"),
    "two conditions": ("n", "self.n = 0", f"{TICK}if self.n > 5e6 and self.n % 977 == 5:\n{KEEP}"),
    "count down": ("n", "self.n = 50_000", f"self.n -= 1\nif not self.n:\n{KEEP}"),
    "seconds": ("t", "self.t = 0.0", f"self.t += 0.01\nif self.t > 3600:\n{KEEP}"),
    "rare reset": (
        "n",
        "self.n = 0",
        f"{TICK}if self.n % 500 == 0:\n    self.kept.zero_()\nself.kept.add_(x)\nreturn self.kept * 1",
    ),
    "flag set late": (
        "n",
        "self.n, self.on = 0, False",
        f"y = x * self.on\n{TICK}self.on = self.on or self.n == 700\nreturn y",
    ),
    "index": ("n", "self.n = 0", f"{TICK}return x * [1, 2, 3][self.n // 900 % 3]"),
    "schedule": ("n", "self.n, self.gains = 0, {400: 2}", f"{TICK}return x * self.gains.get(self.n, 1)"),
    "literal set": ("n", "self.n = 0", f"{TICK}if self.n in {{300, 600}}:\n{KEEP}"),
    "numpy counter": ("n", "self.n = np.zeros(1)", f"{TICK}if self.n[0] % 50 == 0:\n{KEEP}"),
    "plain tensor": ("h", "self.h = torch.zeros(1, 4)", "self.h = self.h / 2 + x\nreturn self.h"),
    "delay line": (
        "line",
        "self.line = collections.deque([torch.zeros(1, 4)] * 99, 99)",
        "y = x + self.line[0]\nself.line.append(x)\nreturn y",
    ),
    "window": (
        "seen",
        "self.seen = []",
        "self.seen.append(x)\nif len(self.seen) == 200:\n    return x + self.seen[199] + self.seen[0]\nreturn x * 1",
    ),
    "window made anew": (
        "seen",
        "self.seen = []",
        f"self.seen = self.seen + [x]\nif len(self.seen) % 300 == 0:\n{KEEP}",
    ),
    "dict": (
        "stats['n']",
        "self.stats = {'n': 0, 'gain': 2}",
        f"self.stats['n'] += 1\nif self.stats['n'] > 99:\n{KEEP}",
    ),
    "tuple": ("pair", "self.pair = (0, 2)", f"self.pair = (self.pair[0] + 1, 2)\nif self.pair[0] > 99:\n{KEEP}"),
    "submodule": ("layer.n", "self.layer.n = 0", f"self.layer.n += 1\nif self.layer.n > 99:\n{KEEP}"),
    "helper": ("clock.n", "self.clock = Clock()", f"self.clock.n += 1\nif self.clock.n > 99:\n{KEEP}"),
    "class": ("net.Net.n", "Net.n = 0", f"type(self).n += 1\nif self.n > 99:\n{KEEP}"),
    "global": ("net.CALLS", "", f"global CALLS\nCALLS += 1\nif CALLS > 99:\n{KEEP}"),
    "closure": ("due.n", "self.due = every(99)", f"if self.due():\n{KEEP}"),
    "iterator": ("ticks", "self.ticks = itertools.count(1)", f"if next(self.ticks) % 999 == 0:\n{KEEP}"),
    "generator": ("gains", "self.gains = (1 + x // 999 for x in range(9999))", "return x * next(self.gains)"),
    "own dice": ("dice", "self.dice = np.random.default_rng(0)", f"if self.dice.random() < 1e-6:\n{KEEP}"),
    "global dice": ("random.randrange", "", f"if random.randrange(10**6) == 7:\n{KEEP}"),
    "clock": ("net.time", "self.born = time.time()", f"if time.time() - self.born > 3600:\n{KEEP}"),
    "phases": ("phase", "self.phase = 'a'", f"self.phase = chr(ord(self.phase) + 1)\nif self.phase == 'q':\n{KEEP}"),
}
HELPERS = """
CALLS = 0

@dataclasses.dataclass(slots=True)
class Clock:
    n: int = 0

def every(period):
    n = 0
    def due():
        nonlocal n
        n += 1
        return n % period == 0
    return due
"""
HEALTHY = {
    "cached constant": (
        "self.ramp = None",
        "if self.ramp is None:\n    self.ramp = torch.arange(4.0)\nreturn x * self.ramp",
    ),
    "cache by shape": ("self.ramps = {}", "return x * self.ramps.setdefault(tuple(x.shape), torch.arange(4.0))"),
    "cache in a buffer": (
        "self.ready = False",
        "if not self.ready:\n    self.kept.fill_(3)\n    self.ready = True\nreturn x * self.kept",
    ),
    "cache in a new buffer": (
        "",
        "if not hasattr(self, 'ramp'):\n    self.register_buffer('ramp', torch.arange(4.0))\nreturn x * self.ramp",
    ),
    "log": (
        "self.n = 0",
        f"{TICK}if self.n % 100 == 0:\n    logging.info('%d calls', self.n)\nself.kept.add_(x)\nreturn self.kept * 1",
    ),
    "limit on calls": ("self.n = 0", f"{TICK}assert self.n < 1000\nreturn self.layer(x)"),
    "sampled log": (
        "self.ticks = itertools.count()",
        "if random.random() < 0.01:\n    print(next(self.ticks))\nreturn self.layer(x)",
    ),
    "stopwatch": ("", "start, y = time.time(), self.layer(x)\nself.took = time.time() - start\nreturn y"),
    "layer drop": ("", "return x if np.random.rand() < 0.1 and self.training else self.layer(x)"),
    "last activations": ("", "self.last = self.layer(x)\nreturn self.last.relu()"),
    "all activations": (
        "self.seen = []",
        "self.seen.append(y := self.layer(x))\nif len(self.seen) > 9:\n    self.seen.pop(0)\nreturn y",
    ),
    "features from a hook": (
        "self.found = found = []\nself.layer.register_forward_hook(lambda _, x, y: found.append(y))",
        "self.found.clear()\nself.layer(x)\nreturn self.found[0] * len(self.found)",
    ),
    "flag in a buffer": (
        "self.register_buffer('warm', torch.zeros(1))\nself.n = 0",
        f"{TICK}y = x * self.warm\nself.warm.fill_(1)\nreturn y",
    ),
    "tensor written in place": ("self.total = torch.ones(1, 4)", "return self.total.add_(x) * 1"),
    "parameter written in place": ("self.total = nn.Parameter(torch.ones(1, 4))", "return self.total.add_(x) * 1"),
    "lstm": ("self.lstm = nn.LSTM(4, 4)", "return self.lstm(x)[0]"),
    "weight norm": ("nn.utils.weight_norm(self.layer)", "return self.layer(x)"),
    "spectral norm": ("nn.utils.spectral_norm(self.layer)", "return self.layer(x)"),
    "lazy": (
        "self.lazy = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3))\ntorch.manual_seed(2)",
        "return self.lazy[0](x) + self.lazy(x).sum() * 0",
    ),
}


@pytest.mark.parametrize("case", STATEFUL)
def test_state_in_python_is_named(case):
    name, init, forward = STATEFUL[case]
    assert exported(init, forward, HELPERS)[0].python_state == [name]


@pytest.mark.parametrize("case", HEALTHY)
def test_a_graph_follows_a_module_whose_variables_do_not_matter(case):
    facts, graph = exported(*HEALTHY[case])
    assert (facts.python_state, facts.buffers_db, min(facts.sqnr_db) > 100) == ([], {}, True)
    module = fresh()
    with torch.no_grad():
        for frame in torch.randn(5, 1, 4):
            torch.testing.assert_close(graph(frame), module(frame))


@pytest.mark.parametrize(
    ("name", "init", "forward", "more"),
    [
        ("gain", "self.gain = 1", "return x * self.gain", "def other(self, x):\n    self.gain = 2\n    return x + 1"),
        ("skip", "", "self.skip = x * 2\nreturn x + 1", "def other(self, x):\n    return x + self.skip"),
        ("n", "self.n = 0", "return x * (self.n < 500)", "def other(self, x):\n    self.n += 1\n    return x + 1"),
    ],
)
def test_a_variable_that_passes_between_methods(name, init, forward, more):
    assert exported(init, forward, more=more, methods={"other": {"inputs": FRAME}})[0].python_state == [name]


def test_a_method_that_changes_only_python_is_refused_by_the_variable():
    with pytest.raises(qpipe.UsageError, match=r"keeps state in Python, in muted$"):
        exported("self.muted = 0", "return x * self.muted", more="def mute(self): self.muted = 1", methods={"mute": {}})


def test_a_build_is_refused_by_name():
    report = qpipe.build(write(*STATEFUL["long period"][1:]))
    assert not report.passed
    assert finding(report, "export-mismatch").message == "the model keeps state in Python, in n"


PICTURE = "return self.net(x.repeat(1, 768).view(1, 3, 32, 32))"
SMALL = "hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4, vocab_size=9"
FROM_LIBRARIES = {
    "vit": ("timm", "create_model('test_vit', img_size=32)", PICTURE),
    "levit, which caches its biases": (
        "timm",
        "create_model('levit_128s', img_size=32, embed_dim=(16,), depth=(1,), num_heads=(1,))",
        PICTURE,
    ),
    "bert": ("transformers", f"BertModel(zoo.BertConfig({SMALL}))", "return self.net(inputs_embeds=x[None])[0]"),
    "llama": (
        "transformers",
        f"LlamaModel(zoo.LlamaConfig({SMALL}))",
        "return self.net(inputs_embeds=x[None], use_cache=False)[0]",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FROM_LIBRARIES)
def test_models_from_libraries(case):
    library, making, forward = FROM_LIBRARIES[case]
    facts, _ = exported(f"self.net = zoo.{making}", forward, f"import {library} as zoo")
    assert (facts.python_state, facts.buffers_db, facts.drawn, min(facts.sqnr_db) > 80) == ([], {}, None, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Bert", "Llama", "GPT2"])
def test_other_masks_than_the_examples_show_no_difference_in_a_transformer(kind):
    top = """
    import transformers as zoo
    def made(): return Net(), (torch.arange(8)[None], torch.ones(1, 8, dtype=torch.long))
    """
    init = f"self.net = zoo.{kind}Model(zoo.{kind}Config({SMALL}, use_cache=False))"
    more = "def forward(self, ids, mask): return self.net(input_ids=ids, attention_mask=mask)[0]"
    facts, _ = exported(init, top=top, more=more, model={"source": "net.py:made", "inputs": []})
    assert (facts.python_state, min(facts.sqnr_db) > 80) == ([], True)
