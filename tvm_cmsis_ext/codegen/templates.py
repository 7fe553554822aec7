"""Renders the Jinja templates that sit beside the generators."""

from functools import cache
from typing import Any

import jinja2


@cache
def environment_of(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("tvm_cmsis_ext", package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(path: str, package: str = "codegen", /, **values: Any) -> str:
    """Fills in the template at `path`, relative to one of our packages."""
    return environment_of(package).get_template(path).render(values)
