"""The commands. Each parses its arguments, calls the library and prints the result."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from nearkin.cli.console import (
    can_show_progress,
    print_json,
    print_line,
    print_note,
    print_status,
    show_activity,
    stream_json_list,
    write_output,
)
from nearkin.cli.options import (
    TABLE_HELP,
    ColumnRolePairs,
    Coverage,
    EastingColumn,
    IgnoredColumns,
    JsonFlag,
    LatitudeColumn,
    LongitudeColumn,
    ModelPath,
    NorthingColumn,
    OutputPath,
    TablePath,
    Task,
    ThresholdText,
    create_column_option,
)
from nearkin.tables.formatting import format_count
from nearkin.tables.options import is_named_file

_DEFAULT_PRINTED_NEIGHBORS = 5
_DEFAULT_PRINTED_SUSPECTS = 10


def parse_roles(pairs: list[str] | None) -> dict[str, str]:
    roles = {}
    for pair in pairs or ():
        name, separator, role = pair.rpartition("=")
        if not separator:
            raise BadParameter("Expected COLUMN=ROLE, such as zone=category.", param_hint="--role")
        roles[name] = role
    return roles


def _parse_threshold(text: str | None) -> float | dict[object, float] | None:
    if text is None:
        return None
    name, separator, number = text.rpartition("=")
    try:
        return {name: float(number)} if separator else float(number)
    except ValueError:
        message = "Expected a probability or CLASS=PROBABILITY, such as 0.2 or fraud=0.2."
        raise BadParameter(message, param_hint="--threshold") from None


def run_fit(
    table: TablePath,
    target: Annotated[str, create_column_option("The column to predict.", "--target", "-t")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="MODEL", help="Save the model in this file.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write an HTML report.")
    ] = None,
    task: Annotated[Task | None, Option(help="Inferred from the target by default.")] = None,
    id: Annotated[str | None, create_column_option("Row ids. Detected by default.")] = None,
    ignore: IgnoredColumns = None,
    show: Annotated[
        list[str] | None,
        create_column_option("Store a column for explanations only, not as a feature. Repeatable."),
    ] = None,
    group: Annotated[
        str | None, create_column_option("Grouped cross-validation: a group stays in one fold.")
    ] = None,
    time: Annotated[
        str | None, create_column_option("Time series split: predict later rows from earlier ones.")
    ] = None,
    latitude: LatitudeColumn = None,
    longitude: LongitudeColumn = None,
    easting: EastingColumn = None,
    northing: NorthingColumn = None,
    role: ColumnRolePairs = None,
    k: Annotated[
        int | None, Option("--k", "-k", min=1, metavar="N", help="Fix the number of neighbors.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Fix the metric: euclidean, manhattan, chebyshev, cosine or haversine.",
        ),
    ] = None,
    balanced: Annotated[
        bool, Option("--balanced", help="Class weights for imbalanced data: equal in total.")
    ] = False,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Random seed of the folds.")
    ] = None,
    json: JsonFlag = False,
    **read_options: Any,
) -> None:
    """Tune a model on a table, and cross-validate it."""
    from nearkin.cli.rendering import print_summary
    from nearkin.table_model.output_paths import check_not_table_path, check_output_paths

    roles = parse_roles(role)
    check_output_paths([output, report], [table])
    check_not_table_path(output, "the model", "model.nearkin")
    check_not_table_path(report, "the report", "report.html")

    import nearkin
    from nearkin.table_model.reporting import ExcludedColumnWarning

    warnings.simplefilter("ignore", ExcludedColumnWarning)  # the summary lists these columns
    model = nearkin.TableModel.fit(
        table,
        target,
        task=task,
        id=id,
        ignore=ignore or (),
        show=show or (),
        group=group,
        time=time,
        latitude=latitude,
        longitude=longitude,
        easting=easting,
        northing=northing,
        roles=roles,
        k=k,
        metric=metric,
        balanced=balanced,
        seed=seed,
        progress=True,
        **read_options,
    )
    if output:
        nearkin.save(model, output)
    if report:
        with show_activity("Writing the report"):
            model.write_report(report)
    print_summary(model.info(), as_json=json)
    if report:
        print_status(f"Wrote the report to {report}")
    if output:
        print_status(f"Saved the model in {output}")
    else:
        print_note("The model was not saved. To predict with it, add: -o model.nearkin")


def run_predict(
    model_path: ModelPath,
    table: TablePath,
    output: OutputPath = None,
    coverage: Coverage = 0.9,
    threshold: ThresholdText = None,
    keep: Annotated[
        list[str] | None, create_column_option("Copy an input column to the result. Repeatable.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print JSON Lines instead of CSV.")] = False,
    **read_options: Any,
) -> None:
    """Predict the target for each row of a table.

    The result is CSV on standard output, unless --output names a file.
    """
    from nearkin.cli.model_files import load_model
    from nearkin.table_model.output_paths import check_output_paths

    if json and is_named_file(output):
        raise BadParameter("Choose either --json or --output; a .jsonl file gets JSON Lines.")
    parsed_threshold = _parse_threshold(threshold)
    check_output_paths([output], [model_path, table])
    model = load_model(model_path)
    frames = model.predict_chunks(
        table,
        coverage=coverage,
        threshold=parsed_threshold,
        keep=keep or (),
        progress=can_show_progress(output),
        **read_options,
    )
    if isinstance(parsed_threshold, float):
        print_note(f"The threshold applies to the class {model.positive_class!r}.")
    write_output(frames, output, json_lines=json)


def run_score(
    model_path: ModelPath,
    table: TablePath,
    coverage: Coverage = 0.9,
    threshold: ThresholdText = None,
    json: JsonFlag = False,
    **read_options: Any,
) -> None:
    """Evaluate a model on a table that has the target column."""
    from nearkin.cli.model_files import load_model
    from nearkin.cli.rendering import print_scores

    parsed_threshold = _parse_threshold(threshold)
    model = load_model(model_path)
    with show_activity("Scoring"):
        scores = model.score(table, coverage=coverage, threshold=parsed_threshold, **read_options)
    if json:
        print_json(scores)
    else:
        print_scores(scores)


def run_explain(
    model_path: ModelPath,
    table: Annotated[
        Path | None,
        Argument(metavar="[TABLE]", help=f"{TABLE_HELP} By default, the training rows."),
    ] = None,
    row: Annotated[
        list[str] | None,
        Option("--row", "--id", metavar="ID", help="Explain only this row. Repeatable."),
    ] = None,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Neighbors to list: 5 on screen or a page, and else all."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write an .html page, or a table like .csv."),
    ] = None,
    coverage: Coverage = 0.9,
    json: JsonFlag = False,
    **read_options: Any,
) -> None:
    """Show the training rows behind each prediction."""
    from nearkin.cli.explanations import print_explanation
    from nearkin.cli.model_files import load_model
    from nearkin.table_model.explanation import tabulate_explanations
    from nearkin.table_model.output_paths import check_output_paths

    if json and output:
        raise BadParameter("Choose either --json or --output.")
    check_output_paths([output], [model_path, table])
    model = load_model(model_path)
    if output and output.suffix.lower() in (".html", ".htm"):
        with show_activity("Explaining"):
            row_count = model.write_explanations(
                output,
                table,
                ids=row or None,
                top=top or _DEFAULT_PRINTED_NEIGHBORS,
                coverage=coverage,
                **read_options,
            )
        print_status(f"Wrote a page of {format_count(row_count)} to {output}")
        return
    if top is None and not (json or output):
        top = _DEFAULT_PRINTED_NEIGHBORS
    explained_rows = model.explain(
        table, ids=row or None, top=top, coverage=coverage, **read_options
    )
    if output:
        write_output(tabulate_explanations(explained_rows), output, "Explaining")
    elif json:
        stream_json_list(explained_rows)
    else:
        roles = model.info(scores=False)["roles"]
        shown = [name for name, role in roles.items() if role == "show"]
        for explained_row in explained_rows:
            print_explanation(explained_row, model.target, shown)


def run_neighbors(
    table: Annotated[
        Path,
        Argument(metavar="TABLE", help=f"{TABLE_HELP} Or a .npy file."),
    ],
    other: Annotated[
        Path | None,
        Argument(metavar="[OTHER]", help="The table to search. By default, TABLE itself."),
    ] = None,
    k: Annotated[int, Option("--k", "-k", min=1, metavar="N", help="Neighbors per row.")] = 5,
    output: OutputPath = None,
    id: Annotated[str | None, create_column_option("Row ids.")] = None,
    other_id: Annotated[
        str | None, create_column_option("Row ids of OTHER, if the name differs from --id.")
    ] = None,
    show: Annotated[
        list[str] | None, create_column_option("Include a column of the neighbors. Repeatable.")
    ] = None,
    ignore: IgnoredColumns = None,
    role: ColumnRolePairs = None,
    latitude: LatitudeColumn = None,
    longitude: LongitudeColumn = None,
    easting: EastingColumn = None,
    northing: NorthingColumn = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The distance metric, such as cosine or gower.")
    ] = None,
    scale: Annotated[
        bool | None, Option("--scale/--no-scale", help="Whether to standardize the columns.")
    ] = None,
    within: Annotated[
        float | None, Option(metavar="DISTANCE", help="The maximum distance (search radius).")
    ] = None,
    recall: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Allow approximate search with this target recall."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Search on the Dask cluster at this address.")
    ] = None,
    **read_options: Any,
) -> None:
    """Find each row's most similar rows, in one table or two (a k-NN join)."""
    from nearkin.join.search import nearest_rows
    from nearkin.table_model.output_paths import check_output_paths
    from nearkin.tables.writing import check_destination

    roles = parse_roles(role)
    check_output_paths([output], [table, other])
    check_destination(output)
    frames = nearest_rows(
        table,
        other,
        k=k,
        id=id,
        other_id=other_id,
        show=show or (),
        ignore=ignore or (),
        roles=roles,
        latitude=latitude,
        longitude=longitude,
        easting=easting,
        northing=northing,
        metric=metric,
        scale=scale,
        within=within,
        recall=recall,
        scheduler=scheduler,
        notify=print_note,
        **read_options,
    )
    write_output(frames, output, "Searching")


def run_audit(
    model_path: ModelPath,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Rows to list: 10 on screen, and otherwise all."),
    ] = None,
    output: OutputPath = None,
    json: JsonFlag = False,
) -> None:
    """Find likely label errors, and check whether k-NN suits the data."""
    from nearkin.cli.model_files import load_model
    from nearkin.cli.rendering import print_audit
    from nearkin.table_model.output_paths import check_output_paths
    from nearkin.tables.writing import check_destination

    check_output_paths([output], [model_path])
    check_destination(output)
    with show_activity("Auditing"):
        audit = load_model(model_path).audit()
    if output:
        write_output(audit.flatten_suspects()[:top], output)
    if json:
        print_json(audit.to_dict(top))
    elif str(output) != "-":
        print_audit(audit.to_dict(top or _DEFAULT_PRINTED_SUSPECTS))


def run_add(
    model_path: ModelPath,
    table: TablePath,
    replace: Annotated[
        bool, Option("--replace", help="Replace the rows whose ids the model has (upsert).")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Add the rows even if a column seems to be in other units.")
    ] = False,
    **read_options: Any,
) -> None:
    """Add labeled rows to a model, without tuning again."""
    from nearkin.cli.model_files import edit_model
    from nearkin.cli.rendering import print_added_rows

    with edit_model(model_path) as model:
        previous_summary = model.info(scores=False)
        ids = model.add(table, replace=replace, force=force, **read_options)
    print_added_rows(ids, previous_summary, model.info(scores=False))


def run_remove(
    model_path: ModelPath,
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="The rows' ids.")] = None,
    table: Annotated[
        Path | None, Option("--from", metavar="TABLE", help="A table that lists ids to remove.")
    ] = None,
    **read_options: Any,
) -> None:
    """Remove rows from a model and from its file."""
    from nearkin.cli.model_files import edit_model

    if not (ids or table):
        raise BadParameter("Give the ids of the rows to remove, or --from TABLE.")
    with edit_model(model_path) as model:
        removed_count = model.remove(ids or (), table=table, **read_options)
    print_line(f"Removed {format_count(removed_count)}. The model now has {len(model):,}.")


def run_info(model_path: ModelPath, json: JsonFlag = False) -> None:
    """Describe a model: its column roles, ensemble and cross-validated score."""
    from nearkin.cli.model_files import load_model
    from nearkin.cli.rendering import print_summary

    print_summary(load_model(model_path).info(), as_json=json)
