"""Format results, and write them to docs/benchmarks.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def format_seconds(value):
    for unit, unit_seconds in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= unit_seconds:
            return f"{float(f'{value / unit_seconds:.3g}'):g} {unit}"
    return "0"


def highlight_miss(text, meets_target):
    """Return `text`, in bold if the result misses its target."""
    return text if meets_target else f"**{text}**"


def format_speedup(ratio, target):
    return highlight_miss(f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.2f}x", ratio >= target)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _find_table(page, name):
    """Match the text between the two markers for the table `name`."""
    match = re.search(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", page, re.DOTALL)
    if match is None:
        raise ValueError(f"{PAGE} has no marker for the table {name!r}")
    return match


def read_published_table(name):
    return _find_table(PAGE.read_text(), name)[0].strip()


def publish_table(name, text):
    page = PAGE.read_text()
    match = _find_table(page, name)
    PAGE.write_text(f"{page[: match.start()]}\n{text}\n\n{page[match.end() :]}")
