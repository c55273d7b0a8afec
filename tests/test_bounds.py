import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.engines import ROOT


def test_oldest_txt_pins_each_lower_bound():
    """Or `make test-bounds` would try other versions than pyproject.toml promises."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "tests/oldest.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = project["optional-dependencies"]
    optional = extras["audio"] + extras["images"] + extras["serve"]
    required = map(Requirement, project["dependencies"] + optional)
    bounds = {
        requirement.name: Version(specifier.version)
        for requirement in required
        for specifier in requirement.specifier
        if specifier.operator == ">=" and requirement.name not in ("torch", "triton")
    }
    assert {name: Version(pinned[name]) for name in bounds} == bounds
