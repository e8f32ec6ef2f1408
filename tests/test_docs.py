"""Test the documentation's examples and links, and the package list in pyproject.toml."""

import re
import tomllib

import pytest
from support import ROOT, read_python_blocks


@pytest.mark.parametrize("page", ["python.md", "detectors.md", "estimators.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_python_blocks(page)
    for block in read_python_blocks(page):  # each example contains assertions
        exec(block, {})


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda path: path.name
)
def test_relative_links_and_anchors_resolve(page):
    for linked_file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        page_text = (page.parent / linked_file if linked_file else page).read_text(errors="ignore")
        anchors = [
            re.sub(r"\W+", "-", heading.lower().replace("'", ""))
            for heading in re.findall(r"^#+ (.*)", page_text, re.MULTILINE)
        ]
        assert not anchor or anchor in anchors


def test_pyproject_lists_every_package():
    declared_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    package_directories = [
        file.parent.relative_to(ROOT) for file in ROOT.glob("featurelab/**/__init__.py")
    ]
    assert {".".join(directory.parts) for directory in package_directories} <= set(
        declared_packages
    )
