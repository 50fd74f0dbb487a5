"""Render the HTML templates. Every value is escaped, so a table's text stays text."""

import jinja2

from nearkin.report.rows import format_cell, format_text
from nearkin.tables.formatting import format_count, format_percent
from nearkin.utils.filesystem import FilePath, write_atomically


def write_page(path: FilePath, template_name: str, **context: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nearkin.report", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": format_text, "percent": format_percent, "cell": format_cell}
    page = environment.get_template(template_name).render(context, format_count=format_count)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")
