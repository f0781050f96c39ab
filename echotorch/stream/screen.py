"""Rendering of a stream's snapshot for the live page and the recording, with burnt-in text redacted."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from echotorch.core.reasons import Reason
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.report.video import overlay
from echotorch.report.video.overlay import CANVAS_WIDTH, CHART_HEIGHT, LINE_HEIGHT, MARGIN
from echotorch.report.video.panels import Panel
from echotorch.report.video.text import TEXT_COLOUR, draw_text
from echotorch.stream.player import Played
from echotorch.stream.statistics import (
    CURVE_WINDOW_SECONDS,
    REDACTION_FRAME_COUNT,
    StreamSnapshot,
    format_beat,
)

_PANEL_SIDE, _CAPTION_LINE_COUNT = 480, 2
_CAPTION_TOP = _PANEL_SIDE + 3 * MARGIN
_CHART_BOTTOM = _CAPTION_TOP + (_CAPTION_LINE_COUNT + 1) * LINE_HEIGHT + CHART_HEIGHT
_MAX_CROP_DRIFT = 0.06  # the crop is fixed until the sector's bounds move by this fraction of it
# Only motion distinguishes a sector from a screen of text, such as a scanner's patient list.
_HIDDEN_FRAME_REASONS = {Reason.STARTING, Reason.NO_SECTOR, Reason.STILL, Reason.NO_MOTION}


def format_caption(snapshot: StreamSnapshot) -> str:
    """Return one line with the last beat's measures in ``snapshot``, or the reasons why there are none."""
    update = snapshot.played.update
    if not update.reliable:
        return f"Not measured: {'; '.join(update.reasons)}"
    text = format_beat(snapshot.beats[-1]) if snapshot.beats else "waiting for a whole beat"
    return f"{update.view.upper()}, {text}"


class Screen:
    """Renders one stream's snapshots as images of one size. ``aspect`` is pixel height over width."""

    def __init__(self, aspect: float) -> None:
        self._aspect = aspect
        self._panel: Panel | None = None
        self._redacted_frames: tuple[Played, ...] = ()
        self._recent_mask = np.zeros((0, 0), bool)

    def _compute_visible_mask(self, snapshot: StreamSnapshot) -> NDArray[np.bool_]:
        """Return the mask (H, W) of the pixels without text in both the recent frames and the current one."""
        frame, sector, recent = snapshot.played.frame, snapshot.played.update.sector, snapshot.recent
        # Once the history is full, its mask is updated at every second new frame.
        new_frame_count = len(set(recent) - set(self._redacted_frames))
        if new_frame_count > (1 if len(recent) == REDACTION_FRAME_COUNT else 0):
            self._redacted_frames = recent
            self._recent_mask = compute_redaction_mask(np.stack([each.frame for each in recent]), sector)
        return np.asarray(self._recent_mask & compute_redaction_mask(frame[None], sector))

    def get_panel(self, snapshot: StreamSnapshot) -> Panel | None:
        """Return the redacted crop for ``snapshot``, or ``None`` if its frame must stay hidden."""
        if not _HIDDEN_FRAME_REASONS.isdisjoint(snapshot.played.update.reason_codes):
            return None
        old = self._panel
        new = Panel.from_mask(self._compute_visible_mask(snapshot), self._aspect, _PANEL_SIDE)
        if old is not None and old.visible_mask.shape == new.visible_mask.shape:
            displacement = np.abs([new.min_corner - old.min_corner, new.max_corner - old.max_corner])
            if (displacement / (old.max_corner - old.min_corner)).max() < _MAX_CROP_DRIFT:
                new = replace(old, visible_mask=new.visible_mask)
        self._panel = new
        return new

    def draw(self, snapshot: StreamSnapshot) -> Image.Image:
        """Render the frame of ``snapshot``, its contours if reliable, the last beat and the curve."""
        update = snapshot.played.update
        image = overlay.create_canvas(
            overlay.wrap_caption(format_caption(snapshot))[:_CAPTION_LINE_COUNT],
            update.reliable,
            _CAPTION_TOP,
            _CHART_BOTTOM,
        )
        if panel := self.get_panel(snapshot):
            overlay.draw_frame(
                image,
                panel,
                snapshot.played.frame,
                overlay.build_contour_lines(update, panel) if update.reliable else [],
            )
        times, sizes, _ = snapshot.curve.T
        if np.isfinite(sizes).any():
            span = update.time - CURVE_WINDOW_SECONDS, update.time
            chart, curve = overlay.build_volume_chart(_CHART_BOTTOM, span, times, sizes, snapshot.millilitres)
            for beat in snapshot.beats:
                if beat.reasons:
                    chart.add_marker(beat.es, "withheld", "warning")
                elif np.isfinite(sizes[times.searchsorted([beat.ed, beat.es])]).all():
                    chart.add_beat_markers(beat.ed, beat.es)
            chart.draw_on(image, overlay.LINE_STYLES)
            if update.reliable:
                ImageDraw.Draw(image).circle(curve[-1].tolist(), 4, TEXT_COLOUR)
        draw_text(
            image,
            CANVAS_WIDTH - MARGIN,
            _CHART_BOTTOM + 10,
            f"{update.time:.0f} s, {snapshot.dropped:,} dropped",
            anchor="ra",
        )
        return image
