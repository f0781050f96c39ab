"""Cardiac phase: 0 at end-diastole, 0.5 at end-systole and 1 at the next end-diastole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.constants import constant

_DIASTOLE_TO_SYSTOLE_RATIO = 1.6  # assumed if a clip shows only one of the two
_MIN_SIZE_FRACTION = 0.05  # a smaller relative change of size is not a contraction
_HYSTERESIS_STD = 0.4  # each half cycle crosses the band of this many standard deviations around the mean
_MAX_COSINE_DEVIATION = 0.5  # between the phase's cosine and the relative size, both from -1 to 1
_MIN_SMOOTHED_FRAMES = 12  # the sizes of a longer loop are smoothed first


class Turn(NamedTuple):
    """An extremum of cavity size at ``frame``: end-diastole if ``full``, and otherwise end-systole."""

    frame: int
    full: bool


class Timing(NamedTuple):
    """Each frame's phase (..., T), and the half cycles from it to the next (..., T)."""

    phases: Tensor
    steps: Tensor


def is_one_beat(declared: tuple[int, int] | None, frame_count: int) -> bool:
    """Return whether a loop of ``frame_count`` frames is short enough to be just its declared beat."""
    return declared is not None and frame_count <= 4 * abs(declared[1] - declared[0])


def reparameterise(time: Tensor, systole: Tensor) -> Tensor:
    """Return the phase at the fraction ``time`` of a beat with ES at the fraction ``systole`` (Casero 5.4).

    The quadratic 5.13 is used where it is monotone, and a ratio of linear terms elsewhere.
    """
    curvature = (0.5 - systole) / (systole * systole - systole)
    ratio = time * (1 - systole) / (time * (1 - systole) + (1 - time) * systole)
    return torch.where(curvature.abs() < 1, curvature * time**2 + (1 - curvature) * time, ratio)


def compute_fourier_basis(phases: Tensor, harmonics: int) -> Tensor:
    """Return 1, cos 2 pi t, sin 2 pi t, cos 4 pi t, ... at ``phases`` (...), (..., 1 + 2 ``harmonics``)."""
    terms = range(1 + 2 * harmonics)
    frequencies = constant(tuple(2 * math.pi * ((term + 1) // 2) for term in terms), phases)
    offsets = constant(tuple(-math.pi / 2 * (term > 0 and term % 2 == 0) for term in terms), phases)
    return torch.addcmul(offsets, phases[..., None], frequencies).cos()


def regress_on_phase(phases: Tensor, values: Tensor, harmonics: int) -> Tensor:
    """Return least-squares Fourier coefficients (1 + 2 ``harmonics``, ...) of ``values`` (F, ...).

    Terms that ``phases`` (F,) do not determine stay zero: from ED and ES alone, all but the constant and the
    first cosine.
    """
    terms = compute_fourier_basis(phases.double(), harmonics)
    kept: list[int] = []
    for term in range(terms.shape[1]):
        if (
            len(kept) < len(terms)
            and torch.linalg.svdvals(terms[:, [*kept, term]])[-1] > 0.15 * len(terms) ** 0.5
        ):
            kept.append(term)
    solver = terms.new_zeros(terms.shape[::-1])
    solver[kept] = torch.linalg.pinv(terms[:, kept])
    return torch.einsum("hf,f...->h...", solver.to(values), values)


def evaluate_fourier_series(coefficients: Tensor, phases: Tensor) -> Tensor:
    """Evaluate the series with ``coefficients`` (1 + 2 harmonics, ...) at ``phases`` (F,), as (F, ...)."""
    basis = compute_fourier_basis(phases, len(coefficients) // 2)
    return (basis @ coefficients.flatten(1)).view(-1, *coefficients.shape[1:])


def compute_timing(marks: Tensor) -> Timing:
    """Return the timing of loops from ``marks`` (B, T): alternately 1 at ED and -1 at ES, and 0 elsewhere.

    The frames before the first mark and after the last assume the loop's mean beat. With fewer than two
    marks, every frame has phase 0.25.
    """
    count, marked = marks.shape[1], marks != 0
    frame = torch.arange(count, device=marks.device)
    previous = torch.where(marked, frame, -1).cummax(1).values
    upcoming = torch.where(marked, frame, count).flip(1).cummin(1).values.flip(1)
    following = pad(upcoming - count, (0, 1))[:, 1:] + count
    anchor = torch.where(previous < 0, upcoming, previous)
    # The leading axis is (systole, diastole).
    in_half_cycle = marks.gather(1, anchor.clamp(max=count - 1)) * constant((1, -1), marks, (2, 1, 1)) > 0
    is_complete = in_half_cycle & (previous >= 0) & (following < count)
    means = is_complete.sum(2, keepdim=True) / (is_complete & marked).sum(2, keepdim=True).clamp(min=1)
    typical = torch.where(
        means > 0,
        means,
        means.flip(0)
        * constant((1 / _DIASTOLE_TO_SYSTOLE_RATIO, _DIASTOLE_TO_SYSTOLE_RATIO), means, (2, 1, 1)),
    )
    systole, diastole = torch.where(is_complete, following - previous, typical.clamp(min=1)).unbind()
    period, known = systole + diastole, typical[0] > 0
    time = (frame - anchor + in_half_cycle[1] * systole) % period / period
    systolic_fraction = systole / period
    steps = 1 / torch.where(time < systolic_fraction, systole, diastole)
    return Timing(
        torch.where(known, reparameterise(time, systolic_fraction), 0.25), torch.where(known, steps, 0.1)
    )


def timing_from_turns(count: int, turns: Sequence[Turn]) -> Timing:
    """Return the timing, each field (T,), of one loop of ``count`` frames with the extrema ``turns``."""
    marks = torch.zeros(1, count)
    marks[0, [extremum.frame for extremum in turns]] = torch.tensor(
        [1.0 if extremum.full else -1.0 for extremum in turns]
    )
    return Timing(*(part[0] for part in compute_timing(marks)))


def mark_extrema(sizes: Tensor, lengths: Tensor) -> Tensor:
    """Return marks (B, T) for `compute_timing`: the extremum of each run above or below the mean size.

    Args:
        sizes: the cavity sizes, (B, T).
        lengths: the number of valid frames in each loop, (B,).
    """
    frame, last = torch.arange(sizes.shape[1], device=sizes.device), lengths[:, None] - 1
    before, after = (
        sizes.gather(1, each) for each in ((frame - 1).clamp(min=0).minimum(last), (frame + 1).minimum(last))
    )
    # Exclude repeated frames, or a long freeze would dominate the mean.
    is_changing = ((frame <= last) & ((after - before).abs() > 1e-5 * sizes)).to(sizes.dtype)
    curve = sizes.lerp((before + after) / 2, 0.5 * (last >= _MIN_SMOOTHED_FRAMES))
    weights = is_changing / is_changing.sum(1, keepdim=True).clamp(min=1)
    mean = (curve * weights).sum(1, keepdim=True)
    centred = (curve - mean) * is_changing
    spread = (centred.square() * weights).sum(1, keepdim=True).sqrt()
    is_outside_band = centred.abs() > (_HYSTERESIS_STD * spread).maximum(_MIN_SIZE_FRACTION / 3 * mean)
    side = (centred.sign() * is_outside_band).gather(1, (is_outside_band * frame).cummax(1).values)
    previous_side = side.gather(1, (frame - 1).clamp(min=0).expand_as(side))
    run, height = (side * previous_side < 0).cumsum(1), centred * side
    # A maximum does not depend on the order of its terms, so these reductions are deterministic on a GPU.
    run_height = torch.zeros_like(height).scatter_reduce_(1, run, height, "amax").gather(1, run)
    is_peak = is_outside_band & (height == run_height)
    peak_numbers = (is_peak * (frame + 1)).long()
    last_peak = torch.zeros_like(run).scatter_reduce_(1, run, peak_numbers, "amax").gather(1, run)
    return side * (frame + 1 == last_peak)


def constrain_phases_to_volume(phases: Tensor, sizes: Tensor, lengths: Tensor) -> Tensor:
    """Clamp ``phases`` so that their cosine is near the relative cavity size, in case of missed beats.

    Args:
        phases: (B, T).
        sizes: the cavity sizes, (B, T).
        lengths: the number of valid frames in each loop, (B,).
    """
    is_valid = torch.arange(sizes.shape[1], device=sizes.device) < lengths[:, None]
    low, high = torch.where(is_valid, sizes, sizes[:, :1]).aminmax(dim=1, keepdim=True)
    relative = (2 * sizes - low - high) / (torch.maximum(high - low, _MIN_SIZE_FRACTION * high) + 1e-9)
    cosine = (
        (2 * math.pi * phases).cos().clamp(relative - _MAX_COSINE_DEVIATION, relative + _MAX_COSINE_DEVIATION)
    )
    systolic_phases = cosine.clamp(-1, 1).acos() / (2 * math.pi)
    return torch.where(phases > 0.5, 1 - systolic_phases, systolic_phases)
