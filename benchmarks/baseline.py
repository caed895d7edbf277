"""Measure another revision of pipeactor in the same run."""

import compileall
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from benchmarks.launch import ROOT
from benchmarks.plan import Comparison


def export(revision: str, folder: Path) -> None:
    """Write that revision's files into the folder, but for its benchmarks: today's are run."""
    command = ["git", "-C", str(ROOT), "archive", "--end-of-options", revision]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise ValueError(f"git cannot export {revision!r}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    if not (folder / "pipeactor").is_dir():
        raise ValueError(f"the revision {revision!r} has no package pipeactor")
    shutil.rmtree(folder / "benchmarks", ignore_errors=True)
    compileall.compile_dir(folder / "pipeactor", quiet=2)  # or its first start would be slower


def with_baseline(comparison: Comparison, folder: Path) -> Comparison:
    """Follow each contender `pipeactor...` by `baseline...`, which imports it from the folder."""
    contenders = []
    for each in comparison.contenders:
        contenders.append(each)
        if each.ours:
            contenders.append(replace(each, name=twin_name(each.name), source=folder))
    return replace(comparison, contenders=contenders)


def twin_name(name: str) -> str:
    return name.replace("pipeactor", "baseline", 1)
