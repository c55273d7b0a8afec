"""A warm start notices a change in anything that the trace read, and in nothing else."""

import importlib
import re
import sys
import textwrap
import types
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import stepgraph
from stepgraph import compilation_counter
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.checkpoints import reference_logits
from tests.engines import DEVICE, greedy, prompts_of, run, small_llm

pytestmark = pytest.mark.usefixtures("without_inductor")

OPS = """
def rescale(x):
    return x * 1.0

def unused(x):
    return x * 10
"""
LATE = "LATE_FACTOR = 1.0"
MODEL = '''
import dataclasses, enum, functools, os
import torch
import pkg.ops
from stepgraph.models.families.qwen import Qwen3

GLOBAL = 1.0
TABLE = {"plain": [lambda x: x * 1.0]}
OPTIONS = {"other": 5}
FLAGS = {"other"}
STAGES = [1.0]
ATTRIBUTE = 1.0
HOOKS = []

class Level(enum.Enum):
    LOW = 1.0
    HIGH = 3.0

LEVEL = Level.LOW

@dataclasses.dataclass
class Settings:
    field: float = 1.0

SETTINGS = Settings()

def scaler(captured):
    def scale(x, default=1.0, *, keyword=1.0):
        return x * captured * default * keyword
    return scale

closure = scaler(1.0)
partial = functools.partial(scaler(1.0), keyword=1.0)

def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

class Helper:
    def apply(self, x):
        return x * 1.0

class Strict:
    def check(self):
        raise LookupError

STRICT = Strict()
SCOPE = {}
exec("""
SCOPED = 1.0
def from_exec(x):
    return x * SCOPED
""", SCOPE)
from_exec = SCOPE["from_exec"]

COPIED = 1.0
COPY = dict(globals(), COPIED=+1.0)
exec("from_copy = lambda x: x * COPIED", COPY)
from_copy = COPY["from_copy"]

class Base(Qwen3):
    class_attribute = 1.0

    def inherited(self, x):
        return x

class Scaled(Base):
    def __init__(self, config):
        super().__init__(config)
        self.attribute = ATTRIBUTE
        self.last = torch.nn.Identity()
        for hook in HOOKS:
            self.last.register_forward_hook(hook)

    @decorated
    def method(self, x):
        return x * 1.0

    @property
    def factor(self):
        return 1.0

    def forward(self, tokens, batch):
        from pkg.late import LATE_FACTOR

        x = pkg.ops.rescale(super().forward(tokens, batch))
        x = x * float(os.environ.get("UNSET_SCALE", "1")) * float(os.environ["SET_SCALE"])
        x = TABLE["plain"][0](x) * GLOBAL * LATE_FACTOR * LEVEL.value * SETTINGS.field
        x = x * OPTIONS.get("multiplier", 1.0) * (3.0 if "loud" in FLAGS else 1.0) * sum(STAGES)
        x = from_exec(partial(closure(x))) * abs(1.0) * getattr(SETTINGS, "extra", 1.0)
        x = self.last(self.inherited(self.method(Helper().apply(from_copy(x)))))
        try:
            x = x * STRICT.check()
        except LookupError:
            pass
        return x * self.class_attribute * self.attribute * self.factor
'''


class Edit(NamedTuple):
    """A change to the package that triples the logits, and a part of the name that it gets."""

    old: str
    new: str
    name: str


def tripled(text, name):
    return Edit(text, text.replace("1.0", "3.0"), name)


def added(text, more, name):
    return Edit(text, text + more, name)


EDITS = {
    "a function of another module": tripled("rescale(x):\n    return x * 1.0", "pkg.ops.rescale"),
    "a module that forward imports": tripled("LATE_FACTOR = 1.0", "pkg.late"),
    "a global": tripled("GLOBAL = 1.0", "pkg.model.GLOBAL"),
    "a key that was missing": added('{"other": 5', ', "multiplier": 3.0', "OPTIONS"),
    "a closure": tripled("closure = scaler(1.0)", "closure"),
    "a global of an exec": tripled("SCOPED = 1.0", "SCOPED"),
    "a method that raised": Edit("raise LookupError", "return 3.0", "STRICT"),
    "a new override": added("(Base):", "\n    inherited = lambda self, x: x * 3.0", "model"),
    "a class attribute": tripled("class_attribute = 1.0", "model"),
}
FURTHER_EDITS = {
    "a hook": added("HOOKS = [", "lambda module, inputs, x: x * 3.0", "model.last"),
    "a lambda in a table": tripled("[lambda x: x * 1.0]", "TABLE['plain'][0]"),
    "a set": added('FLAGS = {"other"', ', "loud"', "FLAGS"),
    "a longer list": added("STAGES = [1.0", ", 2.0", "STAGES"),
    "an enum": Edit("LEVEL = Level.LOW", "LEVEL = Level.HIGH", "LEVEL"),
    "an object's field": added("SETTINGS = Settings(", "3.0", "SETTINGS.field"),
    "an attribute that was missing": added("Settings()", "\nSETTINGS.extra = 3.0", "SETTINGS"),
    "a default argument": added("= scaler(1.0)", "\nclosure.__defaults__ = (3.0,)", "closure"),
    "a partial's argument": tripled("), keyword=1.0)", "partial.keywords"),
    "a copy of a module's globals": tripled("COPIED=+1.0", "COPIED"),
    "a shadowed builtin": added("GLOBAL = 1.0", "\nabs = lambda x: 3.0", "pkg.model"),
    "a method of a temporary": tripled("apply(self, x):\n        return x * 1.0", "Helper"),
    "a decorated method": tripled("method(self, x):\n        return x * 1.0", "model"),
    "a module's attribute": tripled("ATTRIBUTE = 1.0", "model.attribute"),
}


class Package:
    """A user's package on disk. Each `install` imports it afresh, as a new process would."""

    def __init__(self, folder):
        self.folder = folder / "pkg"
        self.folder.mkdir()

    def install(self, old="", new=""):
        sources = {"__init__": "", "ops": OPS, "late": LATE, "model": MODEL}
        assert not old or sum(text.count(old) for text in sources.values()) == 1
        for name, text in sources.items():
            (self.folder / f"{name}.py").write_text(text.replace(old, new))
        for name in ("ops", "late", "model"):
            # Dynamo remembers modules by name, so they keep their identity and lose their contents.
            module = importlib.import_module(f"pkg.{name}")
            for attribute in [x for x in vars(module) if not x.startswith("__")]:
                delattr(module, attribute)
            importlib.reload(module)
        return module.Scaled


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setenv("SET_SCALE", "1")
        yield Package(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "pkg"]:
        del sys.modules[name]


@pytest.fixture
def start(one_layer, package, capsys, monkeypatch):
    """Checks that the logits are transformers' times `multiplier`. Returns the cache's outcome."""
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))

    def start(model_class=None, multiplier=1.0, **arguments):
        if model_class:
            stepgraph.register_model("Mine", model_class)
            arguments["hf_overrides"] = {"architectures": ["Mine"]}
        config = {"cache_dir": package.folder.parent / "cache", "cudagraph_mode": "NONE"}
        arguments |= {"compilation_config": config, "skip_tokenizer_init": True}
        with small_llm(one_layer, **arguments) as llm:
            (output,) = run(llm, prompts_of(9), greedy(1, logprobs=5))
            llm.explain()
        expected = (
            multiplier * reference_logits(one_layer, output.prompt_token_ids)[-1]
        ).log_softmax(-1)
        for token, found in output.outputs[0].logprobs[0].items():
            assert found.logprob == pytest.approx(expected[token].item(), abs=2e-3)
        return outcome_in(capsys)

    return start


def outcome_in(capsys):
    return re.search(r"^  cache +(.*)", capsys.readouterr().out, re.MULTILINE)[1]


@pytest.mark.parametrize(
    "case", [*EDITS, *(pytest.param(case, marks=pytest.mark.slow) for case in FURTHER_EDITS)]
)
def test_an_edit_to_what_the_trace_read_is_a_miss(package, start, case):
    old, new, name = (EDITS | FURTHER_EDITS)[case]
    if not list(package.folder.parent.glob("cache/programs/*")):
        start(package.install())
    outcome = start(package.install(old, new), multiplier=3.0)
    assert outcome.startswith("miss: the nearest entry differs in")
    assert name in outcome


@pytest.mark.parametrize("variable", ["SET_SCALE", "UNSET_SCALE"])
def test_the_environment_that_forward_reads_is_checked(package, start, monkeypatch, variable):
    model_class = package.install()
    start(model_class)
    with monkeypatch.context() as patch:
        patch.setenv(variable, "3")
        assert "os.environ" in start(model_class, multiplier=3.0)
        assert start(model_class, multiplier=3.0).startswith("hit")
    assert start(model_class).startswith("hit")


def test_what_the_trace_did_not_read_is_a_hit(package, start, monkeypatch):
    start(package.install())
    monkeypatch.setenv("ANOTHER_VARIABLE", "3")
    edits = [("x * 10", "x * 20"), ("GLOBAL =", "\n\nGLOBAL ="), ('"other": 5', '"any": 6')]
    with compilation_counter.expect(num_graphs_seen=0):
        for old, new in edits:
            assert start(package.install(old, new)).startswith("hit")


def test_a_hook_is_known_by_its_code_and_not_by_its_handle(package, start):
    for multiplier, expected in ((2.0, "miss"), (2.0, "hit"), (4.0, "miss")):
        model_class = package.install(
            "HOOKS = [", f"HOOKS = [lambda *hooked: hooked[2] * {multiplier}"
        )
        assert start(model_class, multiplier).startswith(expected)


def test_a_patched_class_of_torch_is_a_miss(package, start, monkeypatch):
    model_class = package.install()
    start(model_class)
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda self, x: x * 3.0)
    assert start(model_class, multiplier=3.0).startswith("miss")


@pytest.mark.slow
def test_a_patch_to_transformers_is_a_miss_under_the_bridge(start, monkeypatch):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Model

    def patched(self, *arguments, **keywords):
        output = forward(self, *arguments, **keywords)
        output.last_hidden_state = output.last_hidden_state * 3.0
        return output

    start(model_impl="transformers")
    assert start(model_impl="transformers").startswith("hit")
    forward = Qwen3Model.forward
    monkeypatch.setattr(Qwen3Model, "forward", patched)
    # The reference runs the patched code too.
    assert "model.wrapped.model" in start(model_impl="transformers")


def test_a_notebooks_cell_is_a_hit_until_it_changes(start, monkeypatch):
    cell = """
        class Mine(Qwen3):
            def forward(self, tokens, batch):
                return super().forward(tokens, batch) * FACTOR
    """

    def run_cell(number, factor):
        scope = {"Qwen3": Qwen3, "FACTOR": factor}
        exec(compile(textwrap.dedent(cell), f"<cell {number}>", "exec"), scope)
        return scope["Mine"]

    start(run_cell(1, 1.0))
    assert start(run_cell(2, 1.0)).startswith("hit")
    assert "FACTOR" in start(run_cell(3, 3.0), multiplier=3.0)


def ending_with(function):
    class Mine(Qwen3):
        def forward(self, tokens, batch):
            return function(super().forward(tokens, batch))

    return Mine


def test_a_custom_operations_body_may_change_but_not_its_fake(start):
    settings = types.SimpleNamespace(multiplier=1.0, dtype=torch.float32)

    @torch.library.custom_op("stepgraph_tests::scale", mutates_args=())
    def scale(x: Tensor) -> Tensor:
        return (x * settings.multiplier).to(settings.dtype)

    scale.register_fake(lambda x: x.new_empty(x.shape, dtype=settings.dtype))
    model_class = ending_with(lambda x: scale(x).float())
    start(model_class)
    settings.multiplier = 3.0
    assert start(model_class, multiplier=3.0).startswith("hit")
    settings.dtype = torch.float64
    assert start(model_class, multiplier=3.0).endswith("differs in stepgraph_tests::scale")


def test_what_runs_unseen_by_the_trace_is_not_cached(start, monkeypatch):
    settings = types.SimpleNamespace(multiplier=1.0)

    @torch.compiler.assume_constant_result
    def read_scale():
        return settings.multiplier

    library = torch.library.Library("stepgraph_tests", "FRAGMENT")
    library.define("composite(Tensor x) -> Tensor")
    library.impl("composite", lambda x: x * settings.multiplier, "CompositeImplicitAutograd")
    cases = {
        "read_scale is assumed to be constant": lambda x: x * read_scale(),
        "the body of stepgraph_tests::composite": lambda x: torch.ops.stepgraph_tests.composite(x),
    }
    for reason, function in cases.items():
        with compilation_counter.expect(num_compiled_artifacts_saved=0):
            outcome = start(ending_with(function))
        assert outcome.startswith("not used, because")
        assert reason in outcome


def test_a_tensor_from_outside_the_model_is_refused(start):
    multiplier = torch.ones((), device=DEVICE)
    with pytest.raises(ValueError, match="reads a tensor that is not its own"):
        start(ending_with(lambda x: x * multiplier))


def test_a_model_with_moe_and_mla_is_a_hit(checkpoint, capsys):
    for expected in ("miss", "hit"):
        with small_llm(checkpoint("deepseek-v3"), compilation_config=3) as llm:
            llm.explain()
        assert outcome_in(capsys).startswith(expected)
