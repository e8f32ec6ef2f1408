"""Test object store access against S3, Google Cloud Storage and Azure emulators on loopback."""

import base64
import datetime as dt
import os
import pickle
import re
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from servers import (
    Process,
    find_free_port,
    get_tool_path,
    is_responding,
    start_module,
    start_s3_server,
)
from support import (
    RecordingRunner,
    StageHookRunner,
    add_base_score,
    generate_click_log,
    get_run_outcome,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.io.files import Layout, list_data_files, read_batches
from featurelab.io.leases import hold_lease, raise_if_lease_lost
from featurelab.io.locations import copy_file, format_hadoop_uri, list_files, parse_location
from featurelab.io.object_stores import get_delta_options, get_file_system
from featurelab.io.storage import read_json, write_json
from featurelab.pipeline.outputs import replace_outputs

SECRET = base64.b64encode(b"a-secret-that-no-file-holds").decode()
TABLE = add_base_score(generate_click_log(3000), [])
parametrize_s3_only = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


def start_s3_emulator(directory):
    server = start_s3_server(directory)
    credentials = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), SECRET)
    return server, credentials | {"AWS_ENDPOINT_URL": server.url, "AWS_REGION": "us-east-1"}


def start_gcs_emulator(directory):
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    server_flags = f"start --host 127.0.0.1 --port {port} --in-memory --default-bucket shop".split()
    server = start_module(directory, "gcp_storage_emulator", *server_flags)
    server.wait_for_condition(lambda: is_responding(url))
    return server, {"STORAGE_EMULATOR_HOST": url, "CLOUDSDK_CONFIG": str(directory)}


def start_azure_emulator(directory):
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    server_flags = (
        f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry"
    )
    command = [
        get_tool_path("node_modules/.bin/azurite-blob"),
        *server_flags.split(),
        "--skipApiVersionCheck",
    ]
    server = Process(directory, *command, env={"AZURITE_ACCOUNTS": f"ads:{SECRET}"})
    server.wait_for_condition(lambda: is_responding(url))
    connection_string = f"AccountName=ads;AccountKey={SECRET};BlobEndpoint={url}/ads"
    return server, {
        "AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{connection_string}"
    }


EMULATOR_STARTERS = {
    "s3": start_s3_emulator,
    "gs": start_gcs_emulator,
    "abfs": start_azure_emulator,
}


@pytest.fixture(scope="module", params=list(EMULATOR_STARTERS))
def bucket(request, tmp_path_factory):
    """Yield the URL of an emulated bucket that contains four daily partitions of `TABLE`."""
    scheme, directory = request.param, tmp_path_factory.mktemp("store")
    server, environment_variables = EMULATOR_STARTERS[scheme](directory)
    with server, pytest.MonkeyPatch.context() as patch:
        for variable_name in list(os.environ):
            if variable_name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_")):
                patch.delenv(variable_name)
        for variable_name, variable_value in environment_variables.items():
            patch.setenv(variable_name, variable_value)
        if scheme != "gs":
            get_file_system(scheme).mkdir("shop")
        for day, rows in enumerate(TABLE.iter_slices(750), 1):
            variable_name = "part-0.csv" if day == 2 else "part-0.parquet"
            target_location = parse_location(
                f"{scheme}://shop/logs/dt=2024-03-0{day}/{variable_name}"
            )
            copy_file(write_table(rows.cast(pl.String), directory, variable_name), target_location)
        yield f"{scheme}://shop"


def download_file(address, directory):
    copy_file(parse_location(address), directory / "copy")
    return directory / "copy"


def test_run_apply_and_export_use_store_without_leaking_secret(bucket, tmp_path, home, capsys):
    output_url = f"{bucket}/runs/a"
    cli_options = ["--label", "y", "--base-score", "score", "--time", "dt", "--out", output_url]
    assert main(["run", "--data", f"{bucket}/logs/", *cli_options]) == 0
    run_results = read_json(download_file(f"{output_url}/results.json", tmp_path))
    spec = CrossSpec.load(output_url)
    assert spec.digest == run_results["spec_digest"]
    assert list(spec.sizes) == ["site_x_ad"]

    command = ["apply", f"{output_url}/spec", f"{bucket}/logs", f"{bucket}/crossed"]
    assert main(command) == main(command) == 0
    crossed_rows = pl.read_parquet(
        download_file(f"{bucket}/crossed/dt=2024-03-02/part-0.parquet", tmp_path)
    )
    assert crossed_rows["site_x_ad"].equals(spec.transform(TABLE[750:1500])["site_x_ad"])

    export_url = f"{bucket}/sql".replace("s3:", "s3a:")  # as open-source Spark needs it
    for export_target in ("python", "spark", "spark"):
        assert main(["export", output_url, "--to", export_target, "--out", export_url]) == 0
    runpy.run_path(str(download_file(f"{export_url}/crosses.py", tmp_path)))["self_check"]()
    table_urls = re.findall(
        r"'(\w+://.*?)'", download_file(f"{export_url}/tables.sql", tmp_path).read_text()
    )
    assert (
        sorted(table_urls)
        == list(map(format_hadoop_uri, list_files(parse_location(f"{export_url}/tables"))))
        != []
    )
    assert table_urls[0].startswith(
        export_url.replace("abfs://shop", "abfs://shop@ads.dfs.core.windows.net")
    )

    captured_output = capsys.readouterr()
    assert "4 files were up to date" in captured_output.out
    assert SECRET not in captured_output.out + captured_output.err
    assert not [file for file in list_files(home) if SECRET.encode() in file.read_bytes()]


def test_process_exits_without_stderr_output_after_store_access(bucket):
    script = (
        "import sys, tempfile; from featurelab.io.locations import parse_location\n"
        "with tempfile.TemporaryDirectory(): print(parse_location(sys.argv[1]).is_dir())"
    )
    process = subprocess.run([sys.executable, "-c", script, f"{bucket}/logs"], capture_output=True)
    assert (process.stdout, process.stderr) == (b"True\n", b"")


def read_rows(address):
    return pl.concat(
        map(pl.DataFrame, read_batches(list_data_files(parse_location(address)), Layout()))
    )


@pytest.mark.parametrize("bucket", ["s3", "abfs"], indirect=True)
def test_delta_table_is_read_from_store(bucket, tmp_path):
    write_deltalake(tmp_path, TABLE[:10])
    write_deltalake(tmp_path, TABLE[10:30], mode="overwrite")
    for file in list_files(tmp_path):
        copy_file(file, parse_location(f"{bucket}/delta/{file.relative_to(tmp_path)}"))
    assert read_rows(f"{bucket}/delta").equals(TABLE[10:30])


@parametrize_s3_only
def test_iceberg_table_is_read_from_store(bucket, tmp_path):
    catalog_properties = {
        "s3.access-key-id": SECRET,
        "s3.secret-access-key": SECRET,
        "s3.region": "us-east-1",
    }
    catalog_properties |= {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"]}
    catalog_properties |= {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = SqlCatalog(
        "lake", uri=f"sqlite:///{tmp_path}/db", warehouse=bucket, **catalog_properties
    )
    catalog.create_namespace("ads")
    table = catalog.create_table("ads.t", TABLE.to_arrow().schema, f"{bucket}/iceberg")
    table.append(TABLE[:10].to_arrow())
    table.overwrite(TABLE[10:30].to_arrow())
    assert read_rows(f"{bucket}/iceberg").equals(TABLE[10:30])


@parametrize_s3_only
def test_run_resumes_from_store_on_another_machine(bucket, tmp_path, monkeypatch):
    def run_on_machine(machine, output_name, runner=None):
        monkeypatch.setenv("FEATURELAB_HOME", str(tmp_path / machine))
        run_settings = {"detector": "screen", "source_model": None, "drop": "score"}
        return run_quick_pipeline(
            f"{bucket}/logs", f"{bucket}/{output_name}", runner, **run_settings
        )

    def interrupt_run():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_on_machine("first", "resumed", StageHookRunner("evaluate", interrupt_run))
    resumed_results = run_on_machine("second", "resumed", RecordingRunner())

    def read_job_manifests(machine):
        manifest_files = (tmp_path / machine).glob("runs/*/work/*/receipt.json")
        return {file.parent.name: read_json(file) for file in manifest_files}

    assert "select" in read_job_manifests("first")
    # The manifests include durations, so equality shows that the jobs were not executed again.
    assert read_job_manifests("first").items() < read_job_manifests("second").items()
    assert get_run_outcome(resumed_results) == get_run_outcome(
        run_on_machine("second", "uninterrupted")
    )


@parametrize_s3_only
def test_metadata_service_is_queried_only_on_opt_in(bucket, monkeypatch):
    request_paths = []

    class MetadataHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            self.send_error(404)

        do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), MetadataHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        assert get_file_system("s3").anon
        assert not request_paths
        assert "AWS_EC2_METADATA_DISABLED" not in os.environ
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        get_file_system("s3")
        assert request_paths
        server.shutdown()


@parametrize_s3_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"--data s3://key:{SECRET}@shop/logs", "credentials in the AWS_"),
        (f"--data https://shop/logs?signature={SECRET}", "s3://BUCKET/KEY"),
        ("--data s3://shop/nothing", "s3://shop/nothing does not exist"),
        ("--data s3://shop/logs --out s3://shop/logs", "contains other files"),
    ],
)
def test_invalid_address_error_omits_secret(bucket, options, message, capsys):
    assert main(["run", "--label", "y", *options.split()]) == 1
    error_output = capsys.readouterr().err
    assert message in error_output
    assert SECRET not in error_output


def test_standard_azure_address_preserves_account(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "other")
    address = "abfss://shop@ads.dfs.core.windows.net/logs"
    file = pickle.loads(pickle.dumps(parse_location(address) / "a"))
    assert str(file) == format_hadoop_uri(file) == f"{address}/a"
    assert format_hadoop_uri(parse_location("abfss://shop/logs")) == address.replace("ads", "other")


def test_azure_address_with_embedded_secret_is_rejected():
    with pytest.raises(FeaturelabError, match="a URI must be"):
        parse_location(f"abfss://shop:{SECRET}@ads.dfs.core.windows.net/logs")


@pytest.mark.parametrize("bucket", ["abfs"], indirect=True)
def test_standard_azure_address_is_read_from_its_account_only(bucket):
    address = "abfss://shop@ads.dfs.core.windows.net/logs"
    assert read_rows(address).equals(read_rows(f"{bucket}/logs"))
    with pytest.raises(FeaturelabError, match="names the account 'other'"):
        read_rows(address.replace("ads", "other"))


@parametrize_s3_only
def test_aws_region_configures_s3fs_and_deltalake(bucket, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "cn-north-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    assert get_file_system("s3").s3.meta.region_name == "cn-north-1"
    assert get_delta_options(parse_location(bucket))["aws_region"] == "cn-north-1"


def upload_delta_table(directory, address):
    write_deltalake(directory, TABLE[:10])
    for file in list_files(directory):
        copy_file(file, parse_location(f"{address}/{file.relative_to(directory)}"))


def use_aws_profile(monkeypatch, directory, **options):
    config_lines = [
        f"{option_name} = {option_value}" for option_name, option_value in options.items()
    ]
    (directory / "config").write_text("\n".join(["[default]", *config_lines]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(directory / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@parametrize_s3_only
def test_delta_uses_endpoint_and_ca_bundle_of_profile(bucket, tmp_path, monkeypatch):
    def run_openssl(options):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {options}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)

    run_openssl("-subj /CN=test-ca -keyout ca.key -out ca.pem")
    run_openssl(
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    url = f"https://127.0.0.1:{(port := find_free_port())}"
    options = f"--host 127.0.0.1 --port {port} --ssl-cert server.pem --ssl-key server.key"
    use_aws_profile(monkeypatch, tmp_path, endpoint_url=url, ca_bundle=tmp_path / "ca.pem")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with start_module(tmp_path, "moto.server", *options.split()) as server:
        server.wait_for_condition(lambda: "Running on" in server.log.read_text())
        assert get_delta_options(parse_location(bucket))["aws_endpoint_url"] == url
        get_file_system("s3").mkdir("private")
        upload_delta_table(tmp_path / "table", "s3://private/delta")
        assert read_rows("s3://private/delta").equals(TABLE[:10])


@parametrize_s3_only
def test_delta_reopens_pinned_version_with_renewed_credentials(bucket, tmp_path, monkeypatch):
    def issue_credentials(token):
        expiration_time = dt.datetime.now(dt.UTC) + dt.timedelta(
            minutes=5
        )  # within the refresh window
        credentials = {"Version": 1, "AccessKeyId": "key", "SecretAccessKey": SECRET}
        credentials |= {"SessionToken": token, "Expiration": expiration_time.isoformat()}
        write_json(tmp_path / "credentials.json", credentials)

    def open_table(address, version, options):
        open_calls.append((version, options["aws_session_token"]))
        return DeltaTable(address, version, options)

    upload_delta_table(tmp_path / "table", f"{bucket}/renewed")
    issue_credentials("first")
    use_aws_profile(monkeypatch, tmp_path, credential_process=f"cat {tmp_path}/credentials.json")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    data_files, open_calls = list_data_files(parse_location(f"{bucket}/renewed")), []
    issue_credentials("second")
    monkeypatch.setattr("deltalake.DeltaTable", open_table)
    assert sum(map(len, read_batches(data_files, Layout()))) == 10
    assert open_calls == [(0, "second")]


def test_lease_excludes_live_owner_and_is_released(bucket):
    directory = parse_location(f"{bucket}/leased")
    with hold_lease(directory, "first", timeout_seconds=0.6):
        with pytest.raises(FeaturelabError, match="another run is using"):
            hold_lease(directory, "second", timeout_seconds=6).__enter__()
        raise_if_lease_lost(directory)
    assert not list_files(directory)


@parametrize_s3_only
def test_lease_of_dead_owner_is_taken_over(bucket):
    directory = parse_location(f"{bucket}/abandoned")
    for owner_id, timeout_seconds in (("dead", 3600), ("other", 0.1)):
        (directory / ".lease-1").write_text("dead 0")
        with hold_lease(directory, owner_id, timeout_seconds):
            assert [file.name for file in list_files(directory)] == [".lease-2"]


@parametrize_s3_only
def test_only_one_concurrent_contender_acquires_lease(bucket):
    def try_acquire_lease(owner_id):
        with ExitStack() as stack:
            barrier.wait()
            try:
                stack.enter_context(hold_lease(directory, owner_id, timeout_seconds=6))
            except FeaturelabError:
                return False
            finally:
                barrier.wait()
            return True

    directory, barrier = parse_location(f"{bucket}/contended"), threading.Barrier(4)
    with ThreadPoolExecutor(4) as executor:
        assert sum(executor.map(try_acquire_lease, "abcd")) == 1


@parametrize_s3_only
def test_run_that_lost_its_lease_replaces_no_output(bucket, tmp_path):
    directory = parse_location(f"{bucket}/lost")
    (tmp_path / "results.json").touch()
    with hold_lease(directory, "paused"):
        (directory / ".lease-2").write_text("other 0")
        with pytest.raises(FeaturelabError, match="another run acquired"):
            replace_outputs(directory, {"results.json": tmp_path / "results.json"})
    assert [file.name for file in list_files(directory)] == [".lease-1", ".lease-2"]
