"""The host's compilers and headers, which Inductor and Triton call at run time."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing_for_cpu() -> str | None:
    """What Inductor lacks to compile for a CPU, and what to install; None if nothing."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no C++ compiler (g++, or $CXX)"
    return _missing_header()


def missing_for_triton() -> str | None:
    """What Triton lacks to build its kernel launchers, which are C extensions; None if nothing."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    problems = []
    if not any(map(shutil.which, compilers)):
        problems.append("there is no C compiler; install gcc (`apt install gcc`), or set $CC")
    if header := _missing_header():
        problems.append(header)
    return ". Also, ".join(problems) or None


def _missing_header() -> str | None:
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    if sys.platform == "darwin":  # a framework build
        folders.append(str(Path(sysconfig.get_path("stdlib")).parents[1] / "Headers"))
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if any(Path(folder, "Python.h").is_file() for folder in folders):
        return None
    version = sysconfig.get_python_version()
    return (
        f"there is no Python.h in {folders[0]}; install Python's headers "
        f"(`apt install python{version}-dev`, or `dnf install python{version}-devel`)"
    )
