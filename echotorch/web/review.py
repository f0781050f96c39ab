"""The review page's routes, and the JSON state of a loop."""

import json
from collections.abc import Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from echotorch.clinical.loop import Loop
from echotorch.clinical.loop_summary import summarize_loop
from echotorch.core.errors import InputError
from echotorch.core.views import is_closed
from echotorch.io.decisions import parse_edits, serialize_section
from echotorch.report.export import compute_playback_rate
from echotorch.report.measures import GLOBAL_MEASURES
from echotorch.report.summary import to_rounded_list
from echotorch.report.video.panels import encode_jpeg
from echotorch.review.session import Action, OpenLoop, ReviewSession
from echotorch.segmentation.reviewed import get_blocking_reasons
from echotorch.shape.volume import compute_cavity_sizes
from echotorch.web import player

_JPEG_QUALITY = 92


def _make_json_response(content: Any) -> Response:
    """Non-ASCII characters are escaped, because a file name need not be valid Unicode."""
    return Response(json.dumps(content, separators=(",", ":")), media_type="application/json")


def _format_measures(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (measure.label, f"{measure.format_value(values[name])} {measure.unit}".replace(" %", "%"))
        for name, measure in GLOBAL_MEASURES.items()
        if values.get(name) is not None and not name.startswith("ejection_fraction")
    ]


def _serialize_curve(loop: OpenLoop) -> dict[str, Any]:
    """A declined loop's curve has no unit. It serves only to choose ED and ES."""
    result = loop.result
    sizes = compute_cavity_sizes(result.cavity(), is_closed(result.view)).numpy()
    volumes = result.volumes
    return {
        "sizes": to_rounded_list(100 * sizes / sizes.max() if volumes is None else volumes, 2),
        "unit": None if not result.reliable else "%" if volumes is None else "mL",
    }


def serialize_loop_state(session: ReviewSession, loop: OpenLoop) -> dict[str, Any]:
    """Return what the page shows of ``loop`` in ``session``, except its images and its strain."""
    result, cine, decision = loop.result, loop.display.cine, loop.decision
    ejection_fractions = {beat.ed: beat.ejection_fraction for beat in result.beats}
    return {
        **vars(loop.loop_status),
        **player.serialize_geometry(loop.display.panel, cine.aspect),
        "number": loop.number,
        "revision": decision.revision,
        "history_lengths": session.count_history_steps(loop),
        "edits": serialize_section(decision.edits),
        "mirrored": result.mirrored,
        "apex_down": result.apex_down,
        "pane": decision.edits.pane or session.work.items[loop.number].task.pane,
        "wall_names": result.walls,
        "notes": result.notes,
        "unreliable": not result.reliable,
        "blocking_reasons": [reason.sentence for reason in get_blocking_reasons(result)],
        "blank": not loop.display.panel.visible_mask.any(),
        "rate": compute_playback_rate(cine),
        "times": to_rounded_list(cine.times, 3),
        "contours": player.serialize_contours(result),
        "curve": _serialize_curve(loop),
        "beats": [
            {"ed": ed, "es": es, "fraction": ejection_fractions.get(ed)} for ed, es in result.contractions
        ],
        "measures": _format_measures(result.measures.record()),
    }


def _parse_step(body: bytes) -> tuple[Any, ...]:
    """Return the revision, action, edits and confirmed frames of the JSON request ``body``."""
    try:
        step = json.loads(body)
        edits = parse_edits(step.get("edits", {}))
        return int(step["revision"]), Action(step["action"]), edits, list(map(int, step.get("confirmed", ())))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError("a step needs a revision and an action") from None


def build_review_routes(session: ReviewSession) -> Sequence[Route]:
    """Return the routes of ``session``. They address loops by number, so no request can name a file."""

    def get_work_list(request: Request) -> Response:
        version = session.work.version
        return _make_json_response(
            {"version": version, "rows": session.work.list_rows(request.path_params["version"] - 1)}
        )

    def get_loop_state(request: Request) -> Response:
        return _make_json_response(serialize_loop_state(session, session.open(request.path_params["loop"])))

    async def submit_step(request: Request) -> Response:
        body = await request.body()

        def apply_step() -> Response:
            loop = session.act(request.path_params["loop"], *_parse_step(body))
            return _make_json_response(serialize_loop_state(session, loop))

        return await run_in_threadpool(apply_step)

    def get_frame(request: Request) -> Response:
        display = session.get_cached_loop(request.path_params["loop"]).display
        number = request.path_params["frame"]
        if number >= len(display.cine.frames):
            raise InputError(f"there is no frame {number}: the loop has {len(display.cine.frames)} frames")
        content = encode_jpeg(player.crop_frame(display.panel, display.cine.frames[number]), _JPEG_QUALITY)
        return Response(content, media_type="image/jpeg")

    def get_strain(request: Request) -> Response:
        loop, values = session.get_cached_loop(request.path_params["loop"]), {}
        if loop.result.reliable:
            summary = summarize_loop(Loop(loop.display.cine, loop.result, session.model))
            values = {"global_longitudinal_strain": summary.strain, "heart_rate": summary.heart_rate}
        return _make_json_response({"revision": loop.decision.revision, "measures": _format_measures(values)})

    return [
        Route("/list/{version:int}", get_work_list),
        Route("/loops/{loop:int}", get_loop_state),
        Route("/loops/{loop:int}", submit_step, methods=["POST"]),
        Route("/loops/{loop:int}/frames/{frame:int}", get_frame),
        Route("/loops/{loop:int}/strain", get_strain),
    ]
