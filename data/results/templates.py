"""The templates of the HTML pages."""

from pathlib import Path

import jinja2


def open_templates(folder: Path) -> jinja2.Environment:
    """Users' text is escaped, and a missing value is an error."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
