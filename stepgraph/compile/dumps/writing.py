"""Writing a report's page, and the files that the report holds. It imports no torch."""

import json
from pathlib import Path

from stepgraph.compile.cache import REPORT
from stepgraph.compile.dumps.folder import HTML, MARKDOWN, TRACE, DumpFolder
from stepgraph.compile.dumps.html import to_html
from stepgraph.compile.dumps.markdown import to_markdown
from stepgraph.compile.dumps.page import page
from stepgraph.compile.dumps.report import Profile, Report


def write_report(folder: DumpFolder, report: Report) -> None:
    for index, piece in enumerate(report["pieces"]):
        folder.write(f"pieces/{index}.py", piece["graph"])
        if piece["generated_code"]:
            folder.write(f"kernels/{index}.py", piece["generated_code"])
    _write_page(folder, report)


def add_profile(path: Path, profile: Profile, trace: str) -> None:
    """Complete the dump that has just been written to `path`."""
    folder = DumpFolder(path)
    folder.resume()
    report: Report = json.loads((path / REPORT).read_bytes())
    report["profile"] = profile
    folder.write(TRACE, trace)
    _write_page(folder, report)


def _write_page(folder: DumpFolder, report: Report) -> None:
    blocks = page(report, folder.names - {HTML, MARKDOWN, REPORT})
    folder.write(REPORT, json.dumps(report))
    folder.write(MARKDOWN, to_markdown(blocks))
    folder.write(HTML, to_html(blocks, title=report["model"]))
