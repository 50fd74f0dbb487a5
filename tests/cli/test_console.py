import shlex

import pytest

from nearkin.cli.console import format_flag
from nearkin.tables.messages import Option


@pytest.mark.parametrize(
    ("option", "expected_arguments"),
    [
        (Option("header_line"), ["--header-line"]),
        (Option("header_line", 1), ["--header-line", "1"]),
        (Option("header_line", 0), ["--header-line", "0"]),
        (Option("force", True), ["--force"]),
        (Option("scale", False), ["--no-scale"]),
        (Option("na", ["not known", "$(x)"]), ["--na", "not known", "--na", "$(x)"]),
        (Option("roles", {"it's": "number"}), ["--role", "it's=number"]),
    ],
)
def test_format_flag_gives_shell_arguments(option, expected_arguments):
    assert shlex.split(format_flag(option)) == expected_arguments
