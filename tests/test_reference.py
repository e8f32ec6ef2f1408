"""Test that the reference pages list every setting, subcommand flag and public name."""

import re

import pytest
from support import ROOT

import featurelab
from featurelab import estimators
from featurelab.cli import main
from featurelab.settings import Settings

REFERENCE_DIRECTORY = ROOT / "docs" / "reference"
SETTINGS_PAGE = (REFERENCE_DIRECTORY / "settings.md").read_text()


def read_documented_defaults():
    """Return the text of the Default column of the settings tables, by setting name."""
    settings_section = SETTINGS_PAGE.partition("\n## Presets")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", settings_section, re.MULTILINE))


def read_help_text(capsys, *arguments):
    with pytest.raises(SystemExit):
        main([*arguments, "--help"])
    return capsys.readouterr().out


def test_settings_page_lists_exactly_the_settings_fields():
    assert set(read_documented_defaults()) == set(Settings.model_fields)


def test_settings_page_states_constant_defaults():
    documented_defaults = read_documented_defaults()
    for setting_name, field in Settings.model_fields.items():
        if field.default not in (None, []):
            default_values = field.default if isinstance(field.default, list) else [field.default]
            expected_text = f"`{','.join(map(str, default_values))}`"
            assert documented_defaults[setting_name].lower() == expected_text.lower(), setting_name


def test_settings_page_lists_subcommands_and_their_flags(capsys):
    subcommands = set(re.findall(r"^    (\w+) ", read_help_text(capsys), re.MULTILINE))
    assert "run" in subcommands
    log_flag_rows = "".join(re.findall(r"^\| `--.*", SETTINGS_PAGE, re.MULTILINE))
    for subcommand in subcommands - {"run"}:
        [row] = re.findall(rf"^\| `{subcommand} .*", SETTINGS_PAGE, re.MULTILINE)
        if "log flags" in row:
            row += log_flag_rows
        usage_text = read_help_text(capsys, subcommand).partition("\n\n")[0]
        expected_flags = set(re.findall(r"--[a-z-]+", usage_text))
        assert set(re.findall(r"`(--[a-z-]+)", row)) == expected_flags, subcommand


def test_api_page_lists_public_names():
    page_text = (REFERENCE_DIRECTORY / "api.md").read_text()
    for public_name in [*featurelab.__all__, *estimators.__all__]:
        assert re.search(rf"[`.]{public_name}\b", page_text), public_name
