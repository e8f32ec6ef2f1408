"""Test that a rerun replaces only the files in its manifest, and never mixes two runs' outputs."""

from pathlib import Path

import httpx
import pytest
from servers import start_s3_server

from featurelab import FeaturelabError
from featurelab.io.locations import (
    get_relative_path,
    list_files,
    open_file,
    parse_location,
    write_atomically,
)
from featurelab.jobs.job import Job
from featurelab.pipeline import outputs
from featurelab.pipeline.outputs import RUN_MARKER_FILE, replace_outputs, validate_outputs
from featurelab.pipeline.run_directory import lock_directory

OUTPUT_NAMES = ["results.json", "report.html", "spec/spec.json", "spec/cross_0.parquet"]
OLD_OUTPUTS = dict.fromkeys([*OUTPUT_NAMES, "spec/cross_1.parquet"], "old")
NEW_OUTPUTS = dict.fromkeys(OUTPUT_NAMES, "new")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with (
        start_s3_server(tmp_path_factory.mktemp("s3")) as server,
        pytest.MonkeyPatch.context() as patcher,
    ):
        environment = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_ENDPOINT_URL": server.url,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in environment.items():
            patcher.setenv(name, value)
        httpx.put(f"{server.url}/runs", trust_env=False).raise_for_status()
        yield parse_location("s3://runs")


@pytest.fixture(params=["disk", "s3"])
def output_directory(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket") / tmp_path.name
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def write_files(directory, text_by_name):
    """Write the files in `text_by_name` under `directory`, and return `{name: path}`."""
    for name, text in text_by_name.items():
        with write_atomically(directory / name) as file:
            file.write_text(text)
    return {name: directory / name for name in text_by_name}


def read_files(directory):
    """Return `{relative path: text}` for the files under `directory`, except the run marker."""
    return {
        str(get_relative_path(file, directory)): open_file(file).read().decode()
        for file in list_files(directory)
        if file.name != RUN_MARKER_FILE
    }


def test_replace_outputs_preserves_user_files(output_directory, tmp_path):
    replace_outputs(output_directory, write_files(tmp_path / "old", OLD_OUTPUTS))
    user_files = {"notes.txt": "user", "spec/README": "user", "spec/more/a.csv": "user"}
    write_files(output_directory, user_files)
    validate_outputs(output_directory, [output_directory / "notes.txt"])
    replace_outputs(output_directory, write_files(tmp_path / "new", NEW_OUTPUTS))
    assert read_files(output_directory) == NEW_OUTPUTS | user_files


@pytest.mark.parametrize("name", ["report.html", "predictions.parquet", "spec/cross_0.parquet"])
def test_user_file_at_output_path_raises(output_directory, tmp_path, name):
    replace_outputs(output_directory, write_files(tmp_path / "old", OLD_OUTPUTS))
    write_files(output_directory, {name: "user"})
    with pytest.raises(FeaturelabError, match="modified outside featurelab"):
        validate_outputs(output_directory, [])
    new_paths = write_files(tmp_path / "new", NEW_OUTPUTS | {name: "new"})
    with pytest.raises(FeaturelabError, match="modified outside featurelab"):
        replace_outputs(output_directory, new_paths)
    assert read_files(output_directory) == OLD_OUTPUTS | {name: "user"}


@pytest.mark.parametrize("name", ["predictions.parquet", "work/prepare/train.codes.parquet"])
def test_validate_outputs_rejects_input_at_output_path(output_directory, name):
    with pytest.raises(FeaturelabError, match="overwrite its input"):
        validate_outputs(output_directory, [output_directory / name])


@pytest.mark.parametrize("function_name", ["copy_file", "_move_file"])
def test_interrupted_replace_outputs_is_consistent_and_retryable(
    output_directory, tmp_path, function_name
):
    old_paths = write_files(tmp_path / "old", OLD_OUTPUTS)
    new_paths = write_files(tmp_path / "new", NEW_OUTPUTS)
    for success_count in range(len(NEW_OUTPUTS)):
        replace_outputs(output_directory, old_paths)
        # The patched function raises IndexError after `success_count` calls.
        remaining_calls = [getattr(outputs, function_name)] * success_count
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(
                outputs, function_name, lambda *paths, calls=remaining_calls: calls.pop()(*paths)
            )
            with pytest.raises(IndexError):
                replace_outputs(output_directory, new_paths)
        actual_files = read_files(output_directory)
        if function_name == "copy_file":
            assert actual_files == OLD_OUTPUTS
        else:
            assert actual_files.items() <= NEW_OUTPUTS.items() - {("results.json", "new")}
    replace_outputs(output_directory, new_paths)
    assert read_files(output_directory) == NEW_OUTPUTS


def test_replace_outputs_accepts_run_directory_without_manifest(output_directory, tmp_path):
    write_files(output_directory, OLD_OUTPUTS | {RUN_MARKER_FILE: "", "spec/README": "user"})
    replace_outputs(output_directory, write_files(tmp_path / "new", NEW_OUTPUTS))
    assert read_files(output_directory) == NEW_OUTPUTS | {"spec/README": "user"}


def test_reexecuted_job_preserves_user_files(tmp_path):
    def write_output(directory, name):
        (directory / name).write_text("output")

    with lock_directory(tmp_path):
        Job(tmp_path / "work" / "job", write_output, {"name": "a"}, Path)()
    user_paths = write_files(tmp_path, {"work/job/notes/a": "user", ".partial-notes": "user"})
    with lock_directory(tmp_path):
        Job(tmp_path / "work" / "job", write_output, {"name": "b"}, Path)()
    assert [path.read_text() for path in user_paths.values()] == ["user"] * 2
    assert not (tmp_path / "work" / "job" / "a").exists()
