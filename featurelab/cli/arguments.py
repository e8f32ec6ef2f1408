"""Parse the arguments of the `featurelab` command, and map errors to exit codes."""

import argparse
import datetime as dt
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from featurelab.cli import commands
from featurelab.errors import FeaturelabError
from featurelab.presets import PRESETS
from featurelab.settings import SETTING_GROUPS, split_commas

EXPORT_FORMATS = ("duckdb", "spark", "python", "onnx", "tables")
SPEC_HELP = "a spec or run directory, models:/NAME@champion or models:/NAME/VERSION[/latest]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_build_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
    except (FeaturelabError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="featurelab", description="Find feature crosses that raise AUC.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(function: Any) -> argparse.ArgumentParser:
        command_name, command_summary = function.__name__, function.__doc__
        subparser = subparsers.add_parser(
            command_name, help=command_summary, description=command_summary, allow_abbrev=False
        )
        subparser.set_defaults(command=function)
        return subparser

    _add_settings(add_command(commands.run))
    apply_parser = add_command(commands.apply)
    apply_parser.add_argument("spec", help=SPEC_HELP)
    apply_parser.add_argument(
        "source", metavar="input", help="a file, or a directory of partition files"
    )
    apply_parser.add_argument(
        "output", help="a .parquet file, or a directory for one file per input file"
    )
    _add_log_options(apply_parser)
    apply_parser.add_argument(
        "--start-date",
        type=dt.date.fromisoformat,
        metavar="DATE",
        help="with history, files before DATE are aggregated but not written",
    )
    export_parser = add_command(commands.export)
    export_parser.add_argument("spec", help=SPEC_HELP)
    export_parser.add_argument("--to", required=True, choices=EXPORT_FORMATS)
    export_parser.add_argument(
        "--out", required=True, metavar="DIR", help="the output directory, or a .onnx file"
    )
    diff_parser = add_command(commands.diff)
    diff_parser.add_argument("old", help=SPEC_HELP)
    diff_parser.add_argument("new", help="the spec to compare with old, in the same notation")
    refresh_parser = add_command(commands.refresh)
    refresh_parser.add_argument("spec", help=SPEC_HELP)
    refresh_parser.add_argument(
        "--data", required=True, metavar="PATH", help="a file or directory of labelled rows"
    )
    refresh_parser.add_argument("--last-days", type=int, metavar="N", help="use the newest N days")
    refresh_parser.add_argument(
        "--out", metavar="DIR", help="a new output directory; optional for a models:/ spec"
    )
    refresh_parser.add_argument("--name", help="register the refreshed spec under this name")
    _add_log_options(refresh_parser)
    promote_parser = add_command(commands.promote)
    promote_parser.add_argument("name", help="the registered model name")
    promote_parser.add_argument("version", type=int)
    add_command(commands.rollback).add_argument("name", help="the registered model name")
    _add_prediction_columns(add_command(commands.compare))
    deploy_parser = add_command(commands.deploy)
    deploy_parser.add_argument(
        "file", type=Path, metavar="FILE.toml", help="a settings file, as for run"
    )
    deploy_parser.add_argument(
        "--schedule",
        metavar="CRON",
        help="a cron expression such as '0 3 * * *', in the file's time_zone",
    )
    deploy_parser.add_argument(
        "--image", help="on a container pool, an image that contains featurelab"
    )
    deploy_parser.add_argument("--pool", default="featurelab", help="a work pool (featurelab)")
    serve_parser = add_command(commands.serve)
    serve_parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE.toml",
        help="settings files to serve instead of the presets",
    )
    serve_parser.add_argument(
        "--port", type=int, default=4200, help="the server's port on 127.0.0.1 (4200)"
    )
    serve_parser.add_argument(
        "--schedule",
        action="append",
        default=[],
        metavar="[NAME=]CRON",
        help="a cron schedule such as 'criteo=0 3 * * *', in the file's time_zone (UTC)",
    )
    return parser


def _add_log_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jump-tolerance",
        type=float,
        default=1,
        metavar="X",
        help="multiplier of the thresholds of the history completeness check (1)",
    )
    parser.add_argument(
        "--skip-dates",
        default="",
        metavar="A,B",
        help="dates whose rows are excluded from aggregation, such as 2024-03-25",
    )
    parser.add_argument(
        "--charset",
        metavar="NAME",
        help="the character set of text files, such as windows-1250 (the fitted one)",
    )


def _add_prediction_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="A", help="a file or directory with a label and a score in each row"
    )
    parser.add_argument("new", metavar="B", help="another model's predictions for the same rows")
    for option_name, help_text in {
        "label": "the label column (label)",
        "score": "the score column (score)",
        "key": "the join key of A and B (`row` or `id`, or else the row order)",
        "weight": "the row weight column",
        "group": "the user or request id column; the confidence interval is clustered by it",
        "time": "the time column; the confidence interval is clustered by day",
    }.items():
        parser.add_argument(f"--{option_name}", metavar="COLUMN", help=help_text)
    parser.add_argument(
        "--time-format", metavar="FORMAT", help="the strftime format of --time, if it is ambiguous"
    )
    parser.add_argument("--time-zone", metavar="ZONE", help="the time zone of day boundaries (UTC)")
    parser.add_argument(
        "--positive",
        type=split_commas,
        metavar="A,B",
        help="the label values of the positive class",
    )
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "preset_or_file", nargs="?", metavar="PRESET|FILE.toml", help=", ".join(PRESETS)
    )
    for setting_group in SETTING_GROUPS:
        argument_group = parser.add_argument_group(setting_group.__doc__)
        for setting_name, field in setting_group.model_fields.items():
            flag = "--" + setting_name.replace("_", "-")
            help_text, annotation = str(field.description), field.annotation
            if annotation is bool:
                argument_group.add_argument(flag, action="store_true", default=None, help=help_text)
            elif setting_name != "preset":
                if get_origin(annotation) is Literal:
                    help_text += f": {', '.join(get_args(annotation))}"
                if field.default not in (None, [], 0) or setting_name == "seed":
                    default = field.default
                    help_text += f" ({','.join(default) if isinstance(default, list) else default})"
                argument_group.add_argument(flag, metavar=_get_metavar(annotation), help=help_text)


def _get_metavar(annotation: Any) -> str:
    metavars = {"list": "A,B", "Path": "PATH", "Literal": "NAME", "int": "N", "float": "X"}
    return next(
        (metavar for type_name, metavar in metavars.items() if type_name in str(annotation)), "NAME"
    )
