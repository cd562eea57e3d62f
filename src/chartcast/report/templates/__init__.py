"""The report's Jinja templates. Every value is HTML-escaped."""

from base64 import b64encode
from collections.abc import Iterable
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from chartcast.report.blocks import Block


def _to_data_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()


def _group_by_kind(blocks: Iterable[Block]) -> list[tuple[str, list[Block]]]:
    """Group consecutive blocks of one kind. Jinja's own `groupby` would sort them."""
    return [(kind, list(group)) for kind, group in groupby(blocks, lambda block: block.kind)]


_environment = Environment(loader=PackageLoader("chartcast.report"), autoescape=True, undefined=StrictUndefined)
_environment.filters.update(to_data_url=_to_data_url, group_by_kind=_group_by_kind)


def render_template(name: str, **values: object) -> str:
    """Return the template `name` rendered with `values`."""
    return _environment.get_template(name).render(values)
