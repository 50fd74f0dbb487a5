"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from nearkin.cli.runtime import handle_command

Task = Literal["classification", "regression"]
DecimalMark = Literal["point", "comma"]
QuoteMode = Literal["literal", "multiline"]
DateOrder = Literal["dmy", "mdy", "ymd"]


def create_column_option(help: str, *flags: str) -> object:
    return Option(*flags, metavar="COLUMN", help=help)


TABLE_HELP = (
    "A CSV, JSON, Excel, ODS, Parquet or Feather file, compressed or not; "
    "a Parquet directory; or - for standard input."
)

TablePath = Annotated[Path, Argument(metavar="TABLE", help=TABLE_HELP)]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model file from 'nearkin fit'.")]
OutputPath = Annotated[
    Path | None,
    Option(
        "--output", "-o", metavar="FILE", help="Write a .csv, .tsv, .jsonl, .xlsx or .parquet file."
    ),
]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
Coverage = Annotated[
    float, Option(metavar="FRACTION", help="The coverage of the prediction intervals.")
]
ThresholdText = Annotated[
    str | None,
    Option(
        metavar="[CLASS=]P",
        help="Predict a class from this probability on; by default the true or rarer one of two.",
    ),
]
IgnoredColumns = Annotated[list[str] | None, create_column_option("Exclude a column. Repeatable.")]
ColumnRolePairs = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN=ROLE",
        help="Use a column as a number, category, text, date or time_of_day. Repeatable.",
    ),
]
LatitudeColumn = Annotated[
    str | None, create_column_option("Latitudes in degrees. Distances are then in km.")
]
LongitudeColumn = Annotated[str | None, create_column_option("Longitudes in degrees.")]
EastingColumn = Annotated[
    str | None, create_column_option("Projected x coordinates, on one scale with --northing.")
]
NorthingColumn = Annotated[str | None, create_column_option("Projected y coordinates.")]

_READ_OPTIONS: dict[str, object] = {
    "sheet": Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")],
    "header_line": Annotated[
        int | None, Option(min=0, metavar="N", help="The line with the column names; 0 for none.")
    ],
    "separator": Annotated[str | None, Option(metavar="CHAR", help="The field delimiter.")],
    "quotes": Annotated[
        QuoteMode | None,
        Option(help="Whether quotes are ordinary characters, or may enclose lines like rows."),
    ],
    "encoding": Annotated[
        str | None, Option(metavar="NAME", help="The text encoding, such as utf-8 or cp1252.")
    ],
    "decimal": Annotated[DecimalMark | None, Option(help="The decimal separator.")],
    "dates": Annotated[DateOrder | None, Option(help="The order of day, month and year.")],
    "max_year": Annotated[
        int | None, Option(metavar="YEAR", help="The latest year that two digits can mean.")
    ],
    "na": Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Read this text as a missing value. Repeatable."),
    ],
    "invalid_as_na": Annotated[
        bool | None, Option("--invalid-as-na", help="Read every invalid cell as a missing value.")
    ],
    "text": Annotated[list[str] | None, create_column_option("Read a column as text. Repeatable.")],
    "keep_totals": Annotated[
        bool | None, Option("--keep-totals", help="Keep rows that look like totals.")
    ],
}


def wrap_command(function: Callable[..., None]) -> Callable[..., None]:
    """Run `function` under `handle_command`, with a flag for each of its `**read_options`."""
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if parameters.pop("read_options", None):
        for name, annotation in _READ_OPTIONS.items():
            parameters[name] = inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )

    @functools.wraps(function)
    def run_command(**arguments: Any) -> None:
        # Omitted options keep the defaults of the function and of the library.
        given_arguments = {name: value for name, value in arguments.items() if value is not None}
        with handle_command():
            function(**given_arguments)

    run_command.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=list(parameters.values())
    )
    return run_command
