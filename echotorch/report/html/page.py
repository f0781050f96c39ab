"""The Jinja templates, and a study as one self-contained HTML page."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from echotorch.clinical.analysis import Analysis, DeclinedLoop
from echotorch.report import charts
from echotorch.report.html import bulls_eye
from echotorch.report.html.cine_player import IMAGE_SIDE, build_cine_player
from echotorch.report.measures import GLOBAL_MEASURES, REGIONAL_MEASURES
from echotorch.report.study_json import Document
from echotorch.report.video.panels import Panel, encode_data_url


@cache
def load_template(name: str) -> Template:
    """Return the template ``name`` from the ``templates`` directory."""
    environment = Environment(
        loader=PackageLoader("echotorch.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        GLOBAL_MEASURES=GLOBAL_MEASURES,
        REGIONAL_MEASURES=REGIONAL_MEASURES,
        IMAGE_SIDE=IMAGE_SIDE,
        bulls_eye=bulls_eye,
        charts=charts,
    )
    return environment.get_template(name)


def _encode_declined_frame(loop: DeclinedLoop) -> str | None:
    panel = Panel.from_mask(loop.visible_mask, loop.aspect, IMAGE_SIDE)
    return encode_data_url(panel.render_image(loop.image)) if loop.visible_mask.any() else None


def render_report_page(analysis: Analysis, document: Document) -> str:
    """Return the HTML report of ``analysis``, with the values of its JSON ``document``."""
    views = [
        [(loop.result.typical_beat, build_cine_player(loop)) for loop in stage.loops.values()]
        for stage in analysis.stages
    ]
    declined = [(loop, _encode_declined_frame(loop)) for loop in analysis.declined]
    return load_template("study.html").render(document, views=views, declined=declined)
