"""The page of examples/custom_model.py answers its author's questions."""

import html.parser
import json
import shutil
import sys
from importlib import metadata
from urllib.parse import unquote

import pytest
import torch
from markdown_it import MarkdownIt

from stepgraph import eager
from stepgraph.benchmarks.trace_events import kernel_times
from stepgraph.cli.main import main
from stepgraph.compile.dumps.folder import DumpFolder
from stepgraph.compile.dumps.writing import write_report
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.checkpoints import save_checkpoint
from tests.engines import DEVICE, ROOT, engine_of, small_llm

EXAMPLE = ROOT / "examples/custom_model.py"
SMALL = ["--engine", '{"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64}']


class Parsed(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module", autouse=True)
def registered_for_this_module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_architectures", registry._architectures.copy())
        patch.setattr(sys, "path", sys.path.copy())
        yield
        sys.modules.pop("custom_model", None)


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_checkpoint(("olmo2", {"intermediate_size": 96}), tmp_path_factory.mktemp("olmo"))


@pytest.fixture(scope="module")
def dump(olmo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    options = ["--model-class", str(EXAMPLE), "--profile", "--batch-size", "2", "--context", "40"]
    assert main(["inspect", str(olmo), *SMALL, *options, "-o", str(folder)]) == 0
    return folder


@pytest.fixture
def report(dump):
    return json.loads((dump / "report.json").read_text())


def texts(item):
    source = EXAMPLE.read_text().splitlines()
    for file, number, text in item["lines"]:
        assert (file, text) == (str(EXAMPLE), source[number - 1].strip())
    return " ".join(text for _, _, text in item["lines"])


def test_each_kernel_has_the_models_own_lines(report):
    assert report["calls"][:3] == ["piece 0", "stepgraph::attention", "piece 1"]
    kernels = report["pieces"][1]["kernels"]
    assert all(map(texts, kernels))
    assert "self.o_proj" in texts(kernels[0])
    assert kernels[1]["origin"] == "Inductor"
    assert "post_attention_layernorm" in texts(kernels[1])
    assert kernels[1]["name"] in report["pieces"][1]["generated_code"]


def test_what_fuses_on_a_gpu_and_why_the_rest_does_not(report):
    assert bool(report["gpu_passes"]) == (DEVICE == "cpu")
    passes = {each["name"]: each for each in report["gpu_passes"] or report["passes"]}
    (gate,) = [x for x in passes["fuse_projections"]["fusions"] if "gate_up_proj" in texts(x)]
    assert gate["count"] == 3
    assert [line for line in gate["before"] if "silu(" in line]
    assert "epilogue_activation='silu', epilogue_gated=True" in gate["after"][0]
    reasons = {texts(x): x["reason"] for x in passes["fuse_norms"]["refusals"]}
    assert "read by `add`" in reasons["return x + self.post_feedforward_layernorm(self.mlp(x))"]
    assert sum(x["count"] for x in passes["fuse_residuals"]["refusals"]) == 6


def test_breaks_sizes_and_assumptions(report):
    (attention,) = report["breaks"]
    assert "self.attention(" in texts(attention)
    assert report["engine"]["capture_sizes"][-1] == 64
    assert ["model.layers.*.self_attn.attention.window", "0"] in report["assumptions"]["values"]


def test_the_profile_and_its_timeline_use_the_pages_names(dump, report):
    kernels = report["profile"]["kernels"]
    with_floor = {(x["place"], x["calls"]) for x in kernels if x["floor_microseconds"]}
    assert {("piece 0", 1), ("piece 1", 2), ("between pieces", 3)} <= with_floor
    events = json.loads((dump / "trace.json").read_text())["traceEvents"]
    names = {event.get("name", "") for event in events}
    assert "piece 1" in names
    assert not [name for name in names if "CompiledFxGraph" in name]
    profile = (dump / "index.md").read_text().partition("## Profile")[2]
    assert [row for row in profile.splitlines() if " #2`" in row and "gate_up_proj" in row]


def test_the_page_loads_nothing_and_its_links_lead_to_files(dump):
    page = Parsed((dump / "index.html").read_text())
    assert page.tags.isdisjoint({"script", "link", "img", "iframe"})
    files = [unquote(link) for link in page.links if not link.startswith("#")]
    assert all((dump / name).is_file() for name in files)
    assert {name.partition("/")[0] for name in files} >= {"depyf", "kernels", "pieces", "graphs"}


def test_names_stay_text(report, tmp_path):
    name = "</title><img src=x>`*a*`|[b](c)&amp;_d_"
    report["model"] = report["device"] = name
    report["assumptions"]["values"] = [[name, name]]
    report["pieces"][0] |= {"graph": name, "kernels": [{"name": name, "origin": name, "lines": []}]}
    report["gpu_passes"] = [
        {"name": "a", "about": "b", "refusals": []}
        | {"fusions": [{"count": 1, "lines": [], "before": [f"\n```\n{name}"], "after": []}]}
    ]
    folder = DumpFolder(tmp_path)
    folder.start()
    write_report(folder, report)
    markdown = MarkdownIt().enable("table").render((tmp_path / "index.md").read_text())
    for source, count in (((tmp_path / "index.html").read_text(), 9), (markdown, 7)):
        page = Parsed(source)
        assert page.tags.isdisjoint({"img", "em"})
        assert page.text.count(name) == count


@eager
def checked(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class WithBreak(Qwen3):
    def __init__(self, config):
        super().__init__(config)
        self._gains = [1.25]

    def forward(self, tokens, batch):
        x = super().forward(tokens, batch) * self._gains[0]
        x += checked(x)
        return x


@pytest.mark.usefixtures("without_inductor")
def test_an_eager_function_and_an_addition_in_place_are_explained(one_layer, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", registry._architectures.copy())
    options = ["--model-class", f"{__name__}:WithBreak", "-o", str(tmp_path)]
    assert main(["inspect", str(one_layer), *SMALL, *options]) == 0
    rows = [x for x in (tmp_path / "index.md").read_text().splitlines() if "x += checked" in x]
    assert [row for row in rows if "It is an `@eager` function" in row]
    assert [row for row in rows if "works in place" in row]
    assert "| `model._gains[0]` | 1.25 |" in (tmp_path / "index.md").read_text()


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("missing.py", "there is no file"),
        ("no_such_module", "No module named"),
        (f"{EXAMPLE}:Olmo3", "has no Olmo3"),
        (f"{EXAMPLE}:MLP", "subclass of CausalLM"),
        (str(EXAMPLE), "registers no class for Qwen3ForCausalLM"),
        ("json.py", "another module is named json"),
    ],
)
def test_a_wrong_model_class_is_refused(tiny, tmp_path, monkeypatch, capsys, source, error):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "json.py")
    assert main(["generate", str(tiny), "--model-class", source, "The tide"]) == 2
    assert error in capsys.readouterr().err


def test_a_package_names_its_class_in_an_entry_point(one_layer, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", registry._architectures.copy())
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[stepgraph.models]\nMine = {__name__}:WithBreak\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.entry_points(group=registry.ENTRY_POINT_GROUP)
    with small_llm(one_layer, hf_overrides={"architectures": ["Mine"]}) as llm:
        assert type(engine_of(llm).model) is WithBreak


def test_a_gpus_kernels_go_to_the_piece_that_launched_them():
    def event(kind, name, start, duration, **arguments):
        return {
            "ph": "X",
            "cat": kind,
            "name": name,
            "ts": start,
            "dur": duration,
            "args": arguments,
        }

    def launch(start, name, duration):
        return [
            event("cuda_driver", "cuLaunchKernelEx", start, 1, correlation=start),
            event("kernel", name, start + 1000, duration, correlation=start),
        ]

    inputs = {"Input Dims": [[1, 10], [], [99, 10]], "Input type": ["c10::Half", "", "c10::Half"]}
    events = []
    for step in (0, 100, 200):
        events += [
            event("user_annotation", "stepgraph: launch", step, 90),
            event("user_annotation", "piece 0", step + 10, 30),
            event("cpu_op", "stepgraph::project", step + 11, 10, **inputs),
            event("cpu_op", "aten::mm", step + 14, 5),
            *launch(step + 12, "_norm", 1),
            *launch(step + 15, "void gemm<float>", 4 + step),
            *launch(step + 30, "triton_poi_fused_0", 2),
            *launch(step + 50, "_gumbel", 3),
        ]
    rows = kernel_times(events, slice(1, 3), kv_cache_bytes=0, bytes_per_second=1e9)
    assert [tuple(row.values()) for row in rows] == [
        ("piece 0", "stepgraph::project", "gemm", 1, 154, pytest.approx(2)),
        ("", "", "_gumbel", 1, 3, None),
        ("piece 0", "", "triton_poi_fused_0", 1, 2, None),
        ("piece 0", "stepgraph::project", "_norm", 1, 1, None),
    ]
