"""Exact search of clustered data: against the same search without partitions, and against peers."""

from unittest import mock

from benchmarks import contenders, search
from benchmarks.cases import CASES
from benchmarks.report import format_seconds, format_speedup, format_table
from benchmarks.timing import CORE_COUNT, time_interleaved
from nearkin.indexes.planner import query_planner

SECTION = "Clustered data"
TARGET_PARTITION_SPEEDUP = 3


def time_with_and_without_partitions(case):
    """Return the seconds to fit and query by default, and with the planner's other searchers."""
    rows, queries = case.load_arrays()

    def run_default():
        return contenders.build_nearkin(case, rows, CORE_COUNT)(queries)

    def run_unpartitioned():
        with mock.patch.object(query_planner, "plan_partitioned_scan", return_value=None):
            return run_default()

    if not (run_default() == run_unpartitioned()).all():
        raise AssertionError(f"{case.name}: partitions changed a distance")
    return time_interleaved(run_default, run_unpartitioned, repeats=3)


def benchmark_partitions():
    case_indices = [index for index, case in enumerate(CASES) if case.section == SECTION]
    rows = []
    for case_index, result in search.run_cases(case_indices, CORE_COUNT):
        case = CASES[case_index]
        seconds, unpartitioned_seconds = time_with_and_without_partitions(case)
        rows.append(
            [
                search.describe_case(case),
                format_seconds(seconds),
                format_seconds(unpartitioned_seconds),
                format_speedup(unpartitioned_seconds / seconds, TARGET_PARTITION_SPEEDUP),
                f"{format_seconds(result['seconds'][result['peer']])} {result['peer']}",
                format_speedup(result["ratio"], case.target),
            ]
        )
    header = ["Work", "Fit + query", "Without partitions", "Speed-up", "Fastest peer"]
    header.append("Over the peer")
    return format_table(header, rows)
