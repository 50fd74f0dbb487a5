"""Format a trace as plain text."""

from collections.abc import Callable, Sequence
from typing import Any

from nearkin.tables.formatting import escape_control_characters
from nearkin.tracing.record import Node, Step, Trace, TreeSearch, Vote
from nearkin.utils.arrays import Array
from nearkin.utils.validation import check_positive_int

_MAX_INLINE_ITEMS = 6  # rows, classes or features on one line


def _format_number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-4 <= abs(value) < 1e9 else f"{value:.2g}"


def _join_truncated(
    items: Sequence[Any] | Array, format_item: Callable[[Any], str], separator: str = ", "
) -> str:
    texts = [format_item(item) for item in items[:_MAX_INLINE_ITEMS]]
    if len(items) > _MAX_INLINE_ITEMS:
        texts.append(f"and {len(items) - _MAX_INLINE_ITEMS:,} more")
    return separator.join(texts)


def _format_table[Item](
    header: Sequence[str],
    items: Sequence[Item],
    format_cells: Callable[[Item], Sequence[str]],
    max_lines: int | None,
) -> list[str]:
    """Return the table's lines. A header that starts with ">" right-aligns its column."""
    listed_items = items[:max_lines]
    rows = [[name.lstrip(">") for name in header]]
    rows += [
        [escape_control_characters(cell) for cell in format_cells(item)] for item in listed_items
    ]
    format_specs = [
        f"{'>' if name.startswith('>') else '<'}{max(map(len, column))}"
        for name, column in zip(header, zip(*rows, strict=True), strict=True)
    ]
    lines = ["  ".join(map(format, row, format_specs, strict=True)).rstrip() for row in rows]
    if len(items) > len(listed_items):
        lines.append(f"... and {len(items) - len(listed_items):,} more")
    return lines


def _format_rows(trace: Trace, max_lines: int | None) -> list[str]:
    vote = trace.vote

    def format_cells(rank: int) -> list[str]:
        cells = [str(rank + 1), trace.name(trace.ids[rank]), _format_number(trace.distances[rank])]
        is_neighbor = trace.is_neighbor[rank]
        if vote is None:
            return [*cells, "yes" if is_neighbor else ""]
        target = str(vote.targets[rank]) if vote.totals else _format_number(vote.targets[rank])
        return [*cells, target, _format_number(vote.weights[rank]) if is_neighbor else ""]

    header = [">rank", "row", ">distance"]
    if vote is None:
        header.append("neighbour")
    else:
        header += ["label" if vote.totals else ">target", ">weight"]
    return _format_table(header, range(len(trace.ids)), format_cells, max_lines)


def _format_vote(vote: Vote) -> list[str]:
    if not vote.totals:
        return [f"Prediction: {_format_number(vote.prediction)}"]

    def format_class(label: Any) -> str:
        total = _format_number(vote.totals[label])
        return f"{label} {total} (probability {vote.shares[label]:.4f})"

    voted_classes = [label for label, total in vote.totals.items() if total]
    voted_classes.sort(key=lambda label: -vote.totals[label])
    tie_text = f", by the tie rule {vote.tie_rule!r}" if vote.tie_rule else ""
    return [
        escape_control_characters(
            f"Votes: {_join_truncated(voted_classes, format_class) or 'none'}"
        ),
        escape_control_characters(f"Prediction: {vote.prediction}{tie_text}"),
    ]


def _format_region(node: Node) -> str:
    if node.box is not None:
        return _join_truncated(node.box.T, lambda bounds: "[{:.4g}, {:.4g}]".format(*bounds), " x ")
    assert node.ball is not None
    center, radius = node.ball
    return f"within {radius:.4g} of ({_join_truncated(center, '{:.4g}'.format)})"


def _format_tree(trace: Trace, tree: TreeSearch, max_lines: int | None) -> list[str]:
    def format_node(node: Node) -> list[str]:
        if node.feature is None:
            content = f"leaf: {_join_truncated(sorted(node.ids), trace.name)}"
        else:
            content = f"{len(node.ids):,} rows, split on feature {node.feature} at {node.split:.6g}"
        return ["  " * node.depth + str(node.number), content, _format_region(node)]

    def format_step(step: Step) -> list[str]:
        scanned_rows = _join_truncated(
            range(len(step.ids)),
            lambda rank: f"{trace.name(step.ids[rank])} {_format_number(step.distances[rank])}",
        )
        bound = _format_number(step.bound)
        return [step.action, str(step.node), bound, _format_number(step.limit), scanned_rows]

    node_header = ["node", "contents", "ball" if tree.nodes[0].box is None else "box"]
    step_header = ["step", ">node", ">bound", ">limit", "distances"]
    return [
        "",
        *_format_table(node_header, list(tree.nodes.values()), format_node, max_lines),
        "",
        *_format_table(step_header, tree.steps, format_step, max_lines),
    ]


def format_trace(trace: Trace, max_lines: int | None) -> str:
    if max_lines is not None:
        max_lines = check_positive_int("max_lines", max_lines)
    distance_count = trace.distances_computed
    row_count = len(trace.index)
    if distance_count > row_count:  # tombstoned rows are scanned until the next compaction
        cost = f"{distance_count:,} distances, for {row_count:,} rows and some removed ones"
    else:
        cost = f"{distance_count:,} of {row_count:,} distances"
    lines = [
        escape_control_characters(f"The {trace.method} computed {cost} ({trace.metric})."),
        "",
        *_format_rows(trace, max_lines),
    ]
    if trace.vote:
        lines += ["", *_format_vote(trace.vote)]
    for tree in trace.trees:
        lines += _format_tree(trace, tree, max_lines)
    return "\n".join(lines)
