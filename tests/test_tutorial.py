"""Execute the code blocks of docs/tutorial.md, and compare their output with the page."""

import os
import re
import shlex
import subprocess
import sysconfig

import pytest
from support import ROOT

DECIMAL_PATTERN = r"[+-]?\d+\.\d+"
DECIMAL_TOLERANCE = 0.015  # CPUs and library versions differ in rounding
BLOCK_TIMEOUT_SECONDS = 600


def normalize_whitespace(text):
    return " ".join(text.split())


def assert_output_matches(actual, expected):
    """Assert that `actual` matches `expected`, ignoring whitespace differences.

    Decimal numbers may differ by `DECIMAL_TOLERANCE`. An ellipsis in `expected` matches any text.
    """
    expected = normalize_whitespace(expected)
    pattern = ".*?".join(
        f"({DECIMAL_PATTERN})".join(map(re.escape, re.split(DECIMAL_PATTERN, fragment.strip())))
        for fragment in expected.split("…")
    )
    match = re.fullmatch(pattern, normalize_whitespace(actual))
    assert match, f"expected the output:\n{expected}\ngot:\n{actual}"
    expected_decimals = list(map(float, re.findall(DECIMAL_PATTERN, expected)))
    actual_decimals = list(map(float, match.groups()))
    assert actual_decimals == pytest.approx(expected_decimals, abs=DECIMAL_TOLERANCE)


def run_shell_block(block, working_directory, exports):
    """Run the `exports` statements and then `block` in Bash, and return the standard output."""
    scripts_directory = shlex.quote(sysconfig.get_path("scripts"))
    script = "\n".join([f'export PATH={scripts_directory}:"$PATH"', *exports, block])
    process = subprocess.run(
        ["bash", "-ec", script],
        cwd=working_directory,
        env=os.environ | {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=BLOCK_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, f"{block}\n{process.stderr}"
    return process.stdout


def test_tutorial_prints_documented_output(tmp_path):
    page_text = (ROOT / "docs" / "tutorial.md").read_text()
    code_blocks = re.findall(r"```(\w+)\n(.*?)```", page_text, re.DOTALL)
    assert {language for language, _ in code_blocks} == {"sh", "python", "text"}
    export_statements, shell_output = [], ""
    for language, block in code_blocks:
        if language == "python":  # a later sh block runs the file that its first line names
            file_name = block.splitlines()[0].removeprefix("# ")
            assert ("sh", f"python {file_name}\n") in code_blocks
            (tmp_path / file_name).write_text(block)
        elif language == "sh":
            shell_output = run_shell_block(block, tmp_path, export_statements)
            export_statements += re.findall(r"^export .*", block, re.MULTILINE)
        else:
            assert_output_matches(shell_output, block)
