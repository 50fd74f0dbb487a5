"""The commands that clean a table: `impute` and `outliers`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from nearkin.cli.commands import parse_roles
from nearkin.cli.console import (
    print_grid,
    print_line,
    print_note,
    show_activity,
    stream_json_list,
    write_output,
)
from nearkin.cli.options import (
    ColumnRolePairs,
    IgnoredColumns,
    JsonFlag,
    OutputPath,
    TablePath,
    create_column_option,
)
from nearkin.tables.formatting import truncate_cell

if TYPE_CHECKING:
    import polars as pl

_DEFAULT_PRINTED_OUTLIERS = 10
_TYPED_SUFFIXES = (".parquet", ".xlsx", ".jsonl", ".ndjson")


def run_impute(
    table: TablePath,
    output: OutputPath = None,
    k: Annotated[
        int, Option("--k", "-k", min=1, metavar="N", help="The rows to fill each cell from.")
    ] = 5,
    column: Annotated[
        list[str] | None, create_column_option("Fill only this column. Repeatable.")
    ] = None,
    ignore: IgnoredColumns = None,
    role: ColumnRolePairs = None,
    add_indicator: Annotated[
        bool, Option("--add-indicator", help="Append columns that mark the filled cells.")
    ] = False,
    **read_options: Any,
) -> None:
    """Fill a table's missing cells from similar rows.

    All other cells stay as written. The result is CSV on standard output, unless --output names a
    file.
    """
    from nearkin.cleaning.imputation import fill_table
    from nearkin.table_model.output_paths import check_output_paths
    from nearkin.tables.writing import check_destination

    roles = parse_roles(role)
    check_output_paths([output], [table])
    check_destination(output)
    with show_activity("Imputing"):
        cells, dialect = fill_table(
            table,
            k=k,
            columns=column or (),
            ignore=ignore or (),
            roles=roles,
            add_indicator=add_indicator,
            parse=output is not None and output.suffix.lower() in _TYPED_SUFFIXES,
            notify=print_note,
            read_options=read_options,  # type: ignore[arg-type]
        )
    write_output(cells, output, source_dialect=dialect)


def _describe_difference(entry: Mapping[str, Any]) -> str:
    typical = truncate_cell(entry["typical"] or "missing")
    return f"{entry['column']} {truncate_cell(entry['value'])} (neighbors: {typical})"


def _print_json_ranking(ranking: pl.DataFrame) -> None:
    import polars as pl

    if not (ranking["id"].dtype.is_integer() or ranking["id"].dtype.is_float()):
        ranking = ranking.cast({"id": pl.String, "neighbors": pl.List(pl.String)})
    stream_json_list(ranking.iter_rows(named=True))


def run_outliers(
    table: TablePath,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Rows to list: 10 on screen, and otherwise all."),
    ] = None,
    output: OutputPath = None,
    json: JsonFlag = False,
    k: Annotated[
        int | None,
        Option("--k", "-k", min=1, metavar="N", help="Neighbors to compare with: up to 20."),
    ] = None,
    id: Annotated[str | None, create_column_option("Row ids. Detected by default.")] = None,
    ignore: IgnoredColumns = None,
    role: ColumnRolePairs = None,
    recall: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Allow approximate search with this target recall."),
    ] = None,
    **read_options: Any,
) -> None:
    """Rank a table's most unusual rows, and show what sets each apart."""
    from nearkin.cleaning.outliers import flatten_ranking, rank_outliers
    from nearkin.table_model.output_paths import check_output_paths
    from nearkin.tables.writing import check_destination

    if json and output:
        raise BadParameter("Choose either --json or --output.")
    roles = parse_roles(role)
    check_output_paths([output], [table])
    check_destination(output)
    if top is None and not (json or output):
        top = _DEFAULT_PRINTED_OUTLIERS
    with show_activity("Scoring"):
        ranking = rank_outliers(
            table,
            k=k,
            top=top,
            id=id,
            ignore=ignore or (),
            roles=roles,
            recall=recall,
            notify=print_note,
            **read_options,
        )
    if output:
        write_output(flatten_ranking(ranking), output)
    elif json:
        _print_json_ranking(ranking)
    else:
        rows = [
            [
                str(row["id"]),
                f"{row['score']:.2f}",
                ", ".join(map(str, row["neighbors"])),
                "; ".join(map(_describe_difference, row["columns"])),
            ]
            for row in ranking.iter_rows(named=True)
        ]
        print_grid(["Row", "Score", "Nearest rows", "Set apart by"], rows, right_aligned={1})
        print_line("An ordinary row scores about 1. Scores above 1.5 are worth a look.")
