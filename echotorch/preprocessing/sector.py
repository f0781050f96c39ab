"""Finding the ultrasound sector among text, traces and borders, for a batch of loops on any device.

Echoes change in nearly every frame, unevenly, by more than the recording's noise, over a wide area. Text does
not change, a banner that flickers changes evenly, and a trace is thin and passes each pixel rarely. A still
is searched for dense texture instead.

Nothing here reads a value back or takes a shape from the data. Matrix products hold only whole numbers
below 256, so they are exact in TF32 and bfloat16 too.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, embedding, interpolate, pad

from echotorch_kernels.constants import constant

THUMBNAIL_SIDE = 96  # of a thumbnail
VERTEX_COUNT = 32
THUMBNAIL_COUNT = 12  # enough thumbnails for one search

_PROBE_SIDE = 16
_BLOCK = 6  # thumbnail pixels a side, over which noise is measured
_GOLDEN = (math.sqrt(5) - 1) / 2
# Half a step off the axes, so that no two pixels lie equally far in any direction.
_DIRECTIONS = tuple(
    part(math.tau * (index + 0.5) / VERTEX_COUNT)
    for part in (math.cos, math.sin)
    for index in range(VERTEX_COUNT)
)
# A cut across and a cut down give nine parts of the screen: (top, bottom, both) by (left, right, both).
# These are the parts that are the panes of each layout, in reading order: one, stacked, side by side, quad.
_LAYOUTS = (8, 8, 8, 8, 2, 5, 8, 8, 6, 7, 8, 8, 0, 1, 3, 4)
# For each layout: the weight of echoes in its cuts across and down, and how much its panes may differ.
_CUTS = (0, 0, 0.6, 0, 0, 0.7, 0.6, 0.6)
_UNLIKE = (0, 0.35, 0.45, 0.45)


class Sectors(NamedTuple):
    """The sector of each loop of a batch.

    Attributes:
        polygon: its convex outline in pixels of the input, (B, V, 2); the whole frame if none was found.
        found: whether any part of the frame looks like ultrasound, (B,).
        moving: whether the picture changes from frame to frame, (B,).
        panes: how many moving ultrasound panes the screen has, (B,): 0 for a still, and at most 4.
    """

    polygon: Tensor
    found: Tensor
    moving: Tensor
    panes: Tensor


def _centres(length: int | Tensor, odd: Tensor) -> Tensor:
    """Pixels spread evenly over ``length``, the same from either end, given 1, 3, 5... up to their count."""
    half = odd * length // (4 * len(odd))
    return torch.cat([half, length - 1 - half.flip(-1)], -1)


def sample_thumbnails(
    frames: Tensor, chosen: Tensor, side: int = THUMBNAIL_SIDE, frame_sizes: Tensor | None = None
) -> Tensor:
    """An even grid of pixels from the frames (B, T, H, W) numbered ``chosen`` (B, n), as (B, n, side, side).

    Pixels are picked, not averaged, which keeps the speckle and reads little of the frames.
    ``frame_sizes`` are as in `Hints`.
    """
    loops, count, height, width = frames.shape
    odd, first = torch.arange(1, side, 2, device=frames.device), torch.arange(loops, device=frames.device)
    own_height, own_width = (height, width) if frame_sizes is None else frame_sizes[:, None].split(1, 2)
    rows = (chosen.add(first[:, None], alpha=count) * height)[..., None] + _centres(own_height, odd)
    lines = embedding(rows, frames.flatten(0, 2))
    return lines.gather(3, _centres(own_width, odd).unsqueeze(-2).expand(*rows.shape, side))


def select_moving_frames(
    frames: Tensor, lengths: Tensor, count: int, frame_sizes: Tensor | None = None
) -> Tensor:
    """Frames in time order, (B, count), spread over the part of each loop (B, T, H, W) that moves.

    One is taken from each equal share of that part, at an irregular place, so that no heart rate
    shows the same phase in all.
    """
    time, last = torch.arange(frames.shape[1], device=frames.device), lengths[:, None] - 1
    probe = sample_thumbnails(frames, time.minimum(last), _PROBE_SIDE, frame_sizes).flatten(2).float()
    before = (time - 1).abs().minimum(last)[..., None].expand_as(probe)
    change, real = (probe - probe.gather(1, before)).abs(), (time <= last)[..., None]
    noise = change.mean(2, keepdim=True).masked_fill(~real, 255).amin(1, keepdim=True)
    moved = (change > 2 + 4 * noise).sum(2, keepdim=True).clamp(max=8)
    reached = ((moved**4 + 1) * real).cumsum(1)
    places = tuple((index + 0.1 + 0.8 * ((index + 2) ** 2 * _GOLDEN % 1)) / count for index in range(count))
    return (reached <= constant(places, probe) * reached[:, -1:]).sum(1)


def _noise(grey: Tensor, change: Tensor, grain: Tensor) -> tuple[Tensor, Tensor]:
    """The noise of thumbnails (B, n, h, w), (B, 1, 1, 1), and the most change it explains, (B, 1, h, w).

    It is measured on the background, which lies towards the corners and is dark and flat. A black border
    may surround that, so the noisier part counts. Round text a codec keeps more of the noise.

    Args:
        grain: the change across the first thumbnail, which stands in for ``change`` in a still.
    """
    pairs = change.amax((2, 3), keepdim=True).sign().sum(1, keepdim=True)
    mean = grey.mean(1, keepdim=True)
    maps = torch.cat([grain.where(pairs == 0, change.sum(1, keepdim=True) / pairs), mean, mean * mean], 1)
    activity, level, power = avg_pool2d(maps, _BLOCK).chunk(3, 1)
    contrast = power.addcmul(level, level, value=-1) / (activity * activity)
    outward = torch.linspace(-1, 1, THUMBNAIL_SIDE // _BLOCK, device=grey.device).abs()
    dark = level < (level.amin((2, 3), keepdim=True) + 36).clamp(max=64)
    background = (contrast * (pairs + 1) < 2) & dark & (outward[:, None] + outward > 1.1)
    # In a still, lines and small print pass for noise too, so more of the blocks must agree.
    noisiest = activity.masked_fill(~background, 0).flatten(2).unsqueeze(1).topk(56).values
    noise = noisiest.gather(3, torch.where(pairs == 0, 55, 23))
    # A single pair needs a wider margin than many.
    plain = (noise * (1.5 + pairs.clamp(min=1).reciprocal()) + 0.5).clamp(min=1)
    return noise, interpolate(plain + (contrast > 25) * (40 * noise).clamp(max=6), scale_factor=_BLOCK)


def _boxed(maps: Tensor, band: Tensor) -> Tensor:
    """Sums over the square round each pixel of maps (N, h, w), given a diagonal band of ones."""
    return band.bmm(maps).bmm(band)


def _echoes(thumbnails: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """Where thumbnails (B, n, h, w) hold echoes, as 0 or 1 (B, h, w), and whether those move, (B,)."""
    grey = thumbnails.float()
    signed = grey.diff(dim=1)
    # Signs stay in floating point, whose loops are several times faster than those of comparisons.
    uneven = pad(signed.diff(n=2).sign_(), (1, 1), value=1)
    change, first = uneven.mul_(signed).abs_(), grey[:, :1]
    grain = (first - first.roll(2, 2)).abs_()
    noise, explained = _noise(grey, change, grain)
    changed = change.sub_(explained).relu_().sign_()
    amount = changed.sum((2, 3), keepdim=True)
    counted = (amount > 0.25 * amount.amax(1, keepdim=True)).float()
    rough = (grain > 1.2 * noise).float()
    rough = rough + rough.roll(-2, 2)
    votes = torch.cat([changed.mul_(counted).sum(1, keepdim=True), rough], 1)
    needed = pad(0.35 * 9 * counted.sum(1, keepdim=True), (0, 0, 0, 0, 0, 1), value=0.65 * 18)

    votes, needed = votes.flatten(0, 1), needed.flatten(0, 1)
    bands = (constant((2, 3, 5, 8), grey, (4, 1, 1, 1)) - (place[:, None] - place).abs()).clamp_(0, 1)
    three, five, nine, fifteen = bands.expand(4, *votes.shape).unbind()
    dense = (_boxed(votes, three) - needed).relu_().sign_()
    thick = (_boxed(dense, five) - 23).clamp_(0, 1)
    wide = (_boxed(thick, fifteen) - 15).clamp_(0, 1).mul_(thick)
    large = wide.sum((1, 2), keepdim=True) > 0.005 * THUMBNAIL_SIDE**2
    # Growing back further than the erosion restores the fan's tip.
    moves, still = _boxed(wide, nine).sign_().mul_(dense).mul_(large).unflatten(0, (-1, 2)).unbind(1)
    moving = large[::2]
    return moves.where(moving, still), moving.flatten()


def _cuts(region: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """Either side of the emptiest row and column near the middle of regions (B, h, w), and all of it.

    Returns:
        The three bands of rows and of columns, (B, 2, 3, h), and how full each cut is, (B, 2).
    """
    profile = torch.stack([region.sum(2), region.sum(1)], 1)
    used = profile.sign()
    share = (used.cumsum(2) - used / 2) / used.sum(2, keepdim=True).clamp(min=1)
    depth = profile.where((share - 0.5).abs() < 0.2, THUMBNAIL_SIDE)
    least = depth.amin(2, keepdim=True)
    lowest = (depth == least).float()
    beyond = place - (lowest * place).sum(2, keepdim=True) / lowest.sum(2, keepdim=True)
    bands = torch.stack([beyond < 0, beyond > 0, used > 0], 2)
    peaks = (bands * profile[:, :, None]).amax(3).amin(2)
    return bands, least[..., 0] / peaks.clamp(min=1)


def _hulls(region: Tensor, bands: Tensor, place: Tensor) -> Tensor:
    """The farthest pixel each way, (B, 9, V, 2), of regions (B, h, w) in 3 by 3 bands (B, 2, 3, h)."""
    across, down = constant(_DIRECTIONS, region, (2, VERTEX_COUNT, 1)).unbind()
    rows, columns = bands.unbind(1)
    banded = region[:, None] * columns[:, :, None]
    right, left = (
        (banded * (THUMBNAIL_SIDE + place)).amax(3)[:, :, None],
        (banded * (THUMBNAIL_SIDE - place)).amax(3)[:, :, None],
    )
    reach = torch.where(across > 0, right, left) - THUMBNAIL_SIDE
    score = (reach * across.abs() + place * down).where(right > 0, -4 * THUMBNAIL_SIDE)
    row = (score[:, None] + 8 * THUMBNAIL_SIDE * rows[:, :, None, None]).argmax(4, keepdim=True)
    x = reach[:, None].expand(-1, 3, -1, -1, -1).gather(4, row) * across.sign()
    return torch.cat([x, row - (THUMBNAIL_SIDE - 1) / 2], 4).flatten(1, 2)


def _panes(hulls: Tensor, fill: Tensor, pitch: Tensor) -> tuple[Tensor, Tensor]:
    """The parts that are panes, (B, 4) in reading order, and their sizes (B, 4), zero for no pane.

    Panes are plump, and alike in size and shape. The halves of one sector with a dark middle are not:
    they cut different corners off their bounding boxes.
    """
    low, high = hulls.aminmax(dim=2, keepdim=True)
    extent = high - low + 1e-3
    diagonals = constant((1, 1, 1, -1, -1, 1, -1, -1), hulls, (4, 2))
    shape = (((hulls - low) / extent)[..., None, :] * diagonals).sum(4).amax(2)
    width, height = (extent[:, :, 0] * pitch).unbind(2)
    numbers = torch.arange(4, device=hulls.device)
    layouts = constant(_LAYOUTS, numbers, (4, 4))
    plump = (width > 0.6 * height) & (height > 0.4 * width) & (extent.amin((2, 3)) > 0.15 * THUMBNAIL_SIDE)
    sizes = (width * height * plump)[:, layouts] * (layouts < 8)
    shapes = shape[:, layouts]
    largest, which = sizes.max(2, keepdim=True)
    unlike = (shapes - shapes.gather(2, which[..., None].expand(-1, -1, 1, 4))).abs().amax(3)
    # The clearer the gap between them, the more they may differ.
    bridged = (fill[:, None] * constant(_CUTS, fill, (4, 2))).amax(2, keepdim=True)
    sizes = sizes * ((sizes > 0.35 * largest) & (unlike + bridged < constant(_UNLIKE, hulls, (4, 1))))
    enough = sizes.sign().sum(2) >= constant((1, 2, 2, 3), hulls)
    layout = (enough * numbers).amax(1)
    return layouts[layout], sizes.gather(1, layout[:, None, None].expand(-1, 1, 4))[:, 0]


def detect_sectors(thumbnails: Tensor, size: tuple[int, int] | Tensor, pane: Tensor | None = None) -> Sectors:
    """The sectors of loops, from two or more thumbnails of each, (B, n, h, w). Repeats do not count.

    Args:
        thumbnails: from `thumbnails`; a still is given as repeats of its frame.
        size: the frames' height and width, or each loop's, (B, 2).
        pane: the pane to outline on a dual or quad screen, (B,), from 1 in reading order. For 0 or None,
            and for a pane that is not there, it is the largest.
    """
    place = torch.arange(
        (1 - THUMBNAIL_SIDE) / 2, THUMBNAIL_SIDE / 2, dtype=torch.float32, device=thumbnails.device
    )
    region, moving = _echoes(thumbnails, place)
    if isinstance(size, Tensor):
        frame = size.flip(1).float()[:, None]
    else:
        frame = (constant((1, 0), region) * size[1]).add(constant((0, 1), region) * size[0])
    bands, fill = _cuts(region, place)
    hulls = _hulls(region, bands, place)
    parts, sizes = _panes(hulls, fill, frame)
    numbers = sizes.sign().long().cumsum(1)
    if pane is not None:
        sizes = sizes.where((numbers != pane[:, None]) | (sizes == 0), torch.inf)
    part = parts.gather(1, sizes.argmax(1, keepdim=True))
    hull = hulls.gather(1, part[..., None, None].expand(-1, 1, VERTEX_COUNT, 2))[:, 0] / THUMBNAIL_SIDE
    found = region.amax((1, 2)) > 0
    corners = constant(_DIRECTIONS, region, (2, VERTEX_COUNT)).T.sign() / 2
    polygon = (hull.where(found[:, None, None], corners) + 0.5) * frame - 0.5
    return Sectors(polygon, found, moving, numbers[:, -1].clamp(min=1) * moving)


@dataclass(frozen=True)
class Sector:
    """One loop's `Sectors`, on the host."""

    polygon: Tensor
    found: bool
    moving: bool

    @property
    def shown(self) -> NDArray[np.float32]:
        """The outline of what outputs may show: nothing, where no sector was found."""
        return (self.polygon if self.found else torch.zeros(3, 2)).numpy()


def select_evenly_spaced_frames(count: int, most: int) -> NDArray[np.intp]:
    """Up to ``most`` of ``count`` frames, evenly spread."""
    taken = min(count, most)
    return (2 * np.arange(taken) + 1) * count // (2 * taken)


def find_sector(frames: NDArray[np.uint8]) -> Sector:
    """The sector of frames (T, H, W): the largest, on a screen of several panes."""
    loop = torch.from_numpy(np.require(frames, requirements=("C", "W")))[None]
    chosen = select_moving_frames(loop, torch.tensor([len(frames)]), THUMBNAIL_COUNT)
    polygon, found, moving, _ = detect_sectors(
        sample_thumbnails(loop, chosen), (frames.shape[1], frames.shape[2])
    )
    return Sector(polygon[0], bool(found), bool(moving))
