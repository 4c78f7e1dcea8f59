"""Renders the HTML templates of the reports, with autoescaping."""

from base64 import b64encode
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup


def render_template(template_name: str, filters: dict[str, Callable[..., str]], **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("headcount.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= filters | {"base64": lambda data: b64encode(data).decode()}
    environment.globals["read_asset"] = lambda name: Markup(_read_asset(name))
    return environment.get_template(template_name).render(context)


def build_import_map() -> dict[str, dict[str, str]]:
    """Map "report/NAME" to a data URL of templates/NAME.js, so that the modules load from a single file."""
    names = sorted(file.name for file in (files(__package__) / "templates").iterdir() if file.name.endswith(".js"))
    sources = {name.removesuffix(".js"): b64encode(_read_asset(name).encode()).decode() for name in names}
    return {"imports": {f"report/{name}": f"data:text/javascript;base64,{source}" for name, source in sources.items()}}


def _read_asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")
