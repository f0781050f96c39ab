"""The ED and ES frames of volume curves, from a small one-dimensional network.

The network labels each frame as near ED or near ES, which splits a curve into alternating runs. In each run
it selects one frame, and predicts whether that frame is a true turning point or only where the clip was cut.
`echotorch.training.beats` trains it on simulated curves.
"""

import copy
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from echotorch.core.cine import Cine
from echotorch_kernels.precision import full_precision

WEIGHTS_PATH = Path(__file__).parents[1] / "models" / "beats.safetensors"
MIN_EXTREMUM_LOGIT = 0.5  # of a turning point that is measured; chosen on real loops

_CHANNELS = 48
_DILATIONS = (2, 6, 18, 54, 11, 4)
_LAGS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32)  # frames, in both directions
_RESAMPLED_COUNT = 16  # samples across the context, which describe a short clip at any frame rate
_POOL_RADIUS = 10  # frames; two poolings give the minimum and maximum over the context
_CONTEXT_RADIUS = _POOL_RADIUS * (2 * _POOL_RADIUS + 2)
_STATE_HYSTERESIS = 1.0  # logits
_INDEX_RANGE = 2**32


class BeatCues(NamedTuple):
    """Timing information of B loops of T frames. ``None`` is unknown for the whole batch, NaN for one loop.

    Attributes:
        times: seconds from the first frame, float32 (B, T).
        r_waves: each frame's signed distance from the nearest R wave, in frames, float32 (B, T).
        heart_rate: in beats per minute, float32 (B,). It is used only together with ``times``.
        small_animal: bool (B,). Where true, durations are not compared with a human heart's.
    """

    times: Tensor | None = None
    r_waves: Tensor | None = None
    heart_rate: Tensor | None = None
    small_animal: Tensor | None = None


def compute_r_wave_offsets(times: np.ndarray, r_waves: np.ndarray) -> np.ndarray:
    """Return `BeatCues.r_waves` (T,) from two or more frame ``times`` and sorted ``r_waves``, in seconds."""
    nearest = np.searchsorted((r_waves[1:] + r_waves[:-1]) / 2, times)
    return np.asarray((times - r_waves[nearest]) * ((len(times) - 1) / (times[-1] - times[0])))


def make_beat_cues(cines: Sequence[Cine], frame_count: int) -> BeatCues:
    """Collect the timing information of ``cines`` in host tensors, padded to ``frame_count`` frames."""
    times, r_waves = np.full((2, len(cines), frame_count), np.nan, np.float32)
    for row, cine in enumerate(cines):
        if cine.times is None:
            continue
        length = len(cine.times)
        times[row, :length] = cine.times
        if cine.r_waves is not None and len(cine.r_waves) and length > 1:
            r_waves[row, :length] = compute_r_wave_offsets(cine.times, cine.r_waves)
    heart_rates = np.array([cine.heart_rate or np.nan for cine in cines], np.float32)
    small_animal = np.array([cine.small_animal for cine in cines], bool)
    return BeatCues(
        times=None if np.isnan(times[:, 0]).all() else torch.from_numpy(times),
        r_waves=None if np.isnan(r_waves[:, 0]).all() else torch.from_numpy(r_waves),
        heart_rate=None if np.isnan(heart_rates).all() else torch.from_numpy(heart_rates),
        small_animal=torch.from_numpy(small_animal) if small_animal.any() else None,
    )


class StretchBounds(NamedTuple):
    """Indices (N, 1) into the N = B T flattened frames: of each frame, and of the ends of its stretch."""

    own: Tensor
    first: Tensor
    last: Tensor


def compute_stretch_bounds(stretches: Tensor) -> StretchBounds:
    """Return the bounds of the runs of equal ids in each row of ``stretches`` (B, T)."""
    own = torch.arange(stretches.numel(), device=stretches.device).view_as(stretches)
    starts = stretches != pad(stretches, (1, -1), value=-2)
    first = (own * starts).cummax(1).values.view(-1, 1)
    own = own.view(-1, 1)
    return StretchBounds(own, first, own.scatter_reduce(0, first, own, "amax").gather(0, first))


def _add_optional_input(hidden: Tensor, layer: nn.Linear, features: Tensor) -> Tensor:
    """Add ``layer(features)`` to the rows of ``hidden`` whose first feature is not NaN."""
    known = features[:, :1]
    return hidden.addcmul(layer(features.nan_to_num(0.0, 0.0, 0.0)), known == known)


class _ResidualBlock(nn.Module):
    """A dilated convolution over three gathered frames, so that it never reads outside a stretch."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Linear(3 * _CHANNELS, _CHANNELS)
        self.projection = nn.Linear(_CHANNELS, _CHANNELS, bias=False)

    def forward(self, hidden: Tensor, taps: Tensor) -> Tensor:
        activations = self.convolution(embedding(taps, hidden).flatten(1)).relu_()
        return hidden.addmm(activations, self.projection.weight.T)


class BeatEstimator(nn.Module):
    """Finds the measurable contractions of a batch of volume curves. `load_beat_estimator` returns one."""

    offsets: Tensor
    fractions: Tensor
    gains: Tensor
    signs: Tensor
    adjacent: Tensor

    def __init__(self) -> None:
        super().__init__()
        pooled = range(-_POOL_RADIUS, _POOL_RADIUS + 1)
        lags = [sign * lag for lag in _LAGS for sign in (-1, 1)]
        groups = [
            [-_CONTEXT_RADIUS, _CONTEXT_RADIUS],
            list(pooled),
            [offset * len(pooled) for offset in pooled],
            lags,
            *([-dilation, 0, dilation] for dilation in _DILATIONS),
        ]
        self.group_sizes = [len(group) for group in groups]
        buffers = {
            "offsets": [offset for group in groups for offset in group],
            "fractions": list(range(_RESAMPLED_COUNT)),
            # Differences between close frames are small; the gains give all inputs a similar variance.
            "gains": [8 / abs(lag) ** 0.5 for lag in lags] + [1.5] * _RESAMPLED_COUNT,
            "signs": [1.0, -1.0],
            "adjacent": [-1, 0, 1],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        curve_width = len(lags) + _RESAMPLED_COUNT + 2
        self.ventricle = nn.Linear(curve_width + 3, _CHANNELS)
        self.atrium = nn.Linear(curve_width, _CHANNELS)
        self.frame_interval = nn.Linear(1, _CHANNELS)
        self.heart_rate = nn.Linear(3, _CHANNELS)
        self.r_waves = nn.Linear(2, _CHANNELS)
        self.blocks = nn.ModuleList(_ResidualBlock() for _ in _DILATIONS)
        self.head = nn.Linear(_CHANNELS, 3)

    def _describe_curve(self, curve: Tensor, fine: Tensor, coarse: Tensor, taps: Tensor) -> list[Tensor]:
        """Return unit-free features (N, ...) of ``curve`` (B, T), normalised by its range in the context."""
        curve = curve.reshape(-1, 1)
        extrema = embedding(coarse, embedding(fine, curve * self.signs).amax(1)).amax(1)
        maximum = extrema[:, :1]
        relative_range = extrema.sum(1, keepdim=True) / maximum + 1e-3
        level = (curve / maximum - 1) / relative_range
        return [2 * level + 1, relative_range.log() + 1, (level.take(taps) - level) * self.gains]

    def compute_logits(
        self, sizes: Tensor, atrial_sizes: Tensor | None, bounds: StretchBounds, cues: BeatCues
    ) -> Tensor:
        """Return three logits for each flattened frame, (N, 3).

        They are: the frame is nearer ED than ES; it is its run's turning point; its size is within
        tolerance of the true turning point's.
        """
        all_taps = (bounds.own + self.offsets).clamp(bounds.first, bounds.last)
        context, fine, coarse, lagged, *block_taps = all_taps.split(self.group_sizes, 1)
        span, intervals = context.diff(), _RESAMPLED_COUNT - 1
        resampled = context[:, :1] + (span * self.fractions + intervals // 2) // intervals
        taps = torch.cat([lagged, resampled], 1)
        distances, frame_count = (context - bounds.own).abs(), span + 1
        position = [distances.log1p() - 2.5, distances.diff() / frame_count]
        hidden = self.ventricle(torch.cat(self._describe_curve(sizes, fine, coarse, taps) + position, 1))
        if atrial_sizes is not None:
            features = torch.cat(self._describe_curve(atrial_sizes, fine, coarse, taps), 1)
            hidden = _add_optional_input(hidden, self.atrium, features)
        if cues.times is not None:
            # The frame interval is in units of 25 ms, so that typical logarithms are near 0.
            interval = (40 * cues.times.take(context).diff() / span).view_as(sizes)
            if cues.heart_rate is not None:
                cycles_per_frame = (interval * cues.heart_rate[:, None]).view(-1, 1) / (40 * 60)
                log_cycles = (cycles_per_frame * frame_count).log()
                features = torch.cat([(40 * cycles_per_frame).log(), log_cycles, (6 * log_cycles).tanh()], 1)
                hidden = _add_optional_input(hidden, self.heart_rate, features)
            if cues.small_animal is not None:
                interval = interval.masked_fill(cues.small_animal[:, None], torch.nan)
            hidden = _add_optional_input(hidden, self.frame_interval, interval.log().view(-1, 1))
        if cues.r_waves is not None:
            offsets = cues.r_waves.reshape(-1, 1).asinh()
            hidden = _add_optional_input(hidden, self.r_waves, torch.cat([offsets, offsets.abs() - 2], 1))
        for block, each_taps in zip(self.blocks, block_taps, strict=True):
            hidden = block(hidden, each_taps)
        logits: Tensor = self.head(hidden)
        return logits

    def _centre_in_trough(self, es_frames: Tensor, sizes: Tensor, bounds: StretchBounds) -> Tensor:
        """Move each ES (N, 1) by up to one frame, to minimise the largest size within a tenth of systole.

        That is the training label's definition, which the network resolves only to about one frame.
        """
        radius = (es_frames - bounds.own + 3) // 10
        candidates = (es_frames + self.adjacent).clamp(bounds.own, bounds.last)
        taps = candidates[:, None].addcmul(radius[:, None], self.adjacent[:, None])
        peaks = sizes.take(taps.clamp(bounds.own[:, None], bounds.last[:, None])).amax(1)
        return candidates.gather(1, peaks.argmin(1, keepdim=True))

    def decode_logits(
        self, logits: Tensor, sizes: Tensor, stretches: Tensor, bounds: StretchBounds
    ) -> Tensor:
        """Pair the turning points of `compute_logits` into the result of `forward`."""
        own, first, last = bounds
        state, location, validity = logits.split(1, 1)
        starts = own == first
        decided = (own * (starts | (state.abs() > _STATE_HYSTERESIS))).view_as(sizes).cummax(1).values
        near_ed = (state > 0).take(decided).view(-1, 1)
        runs = (starts | (near_ed != near_ed.roll(1, 0))).cumsum(0)
        # An argmax for each run: the score is in the high bits, and 1 + the index in the low bits, or 0 for
        # a frame that is not measurable. An integer maximum is deterministic on CUDA.
        measurable = (validity > MIN_EXTREMUM_LOGIT) & (stretches.reshape(-1, 1) >= 0)
        keys = ((own + 1) * measurable).add(((location + 256) * 1024).long(), alpha=_INDEX_RANGE)
        best_keys = keys.new_zeros(keys.shape[0] + 2, 1).scatter_reduce_(0, runs, keys, "amax")
        extrema = best_keys.take(runs + self.adjacent) % _INDEX_RANGE - 1
        is_ed = near_ed & (extrema[:, 1:2] == own)
        clamped = extrema.clamp(first, last)
        es_frames = torch.cat([clamped[:, :1], self._centre_in_trough(clamped[:, 2:], sizes, bounds)], 1)
        paired = is_ed & (extrema == clamped)[:, ::2] & (sizes.take(es_frames) < sizes.reshape(-1, 1))
        filling, ejection = torch.where(paired, es_frames % sizes.shape[1], -1).split(1, 1)
        has_ejection = ejection.scatter_reduce(0, first, ejection, "amax").gather(0, first) >= 0
        return torch.where(has_ejection, ejection, filling).view_as(stretches)

    def forward(
        self, sizes: Tensor, atrial_sizes: Tensor | None, stretches: Tensor, cues: BeatCues
    ) -> Tensor:
        """Find the contractions that show both of their turning points.

        Args:
            sizes: the cavity's volume, or a ring's area, in any unit, float32 (B, T).
            atrial_sizes: the atrium's area in any unit, float32 (B, T); a row of NaN is unknown.
            stretches: the id of each frame's uninterrupted stretch, long (B, T); -1 for padding and
                excluded frames. Stretches are independent of each other and of the batch.
            cues: the loops' timing information.

        Returns:
            Long (B, T): at the ED frame of each contraction the index of its ES frame, elsewhere -1.
            A stretch with a whole filling but no whole ejection gives that filling, with ES before ED.
        """
        bounds = compute_stretch_bounds(stretches)
        logits = self.compute_logits(sizes, atrial_sizes, bounds, cues)
        return self.decode_logits(logits, sizes, stretches, bounds)


@cache
@torch.inference_mode(False)
def _read_beat_estimator() -> BeatEstimator:
    with torch.random.fork_rng(devices=[]):  # initialising the layers must not advance the caller's generator
        estimator = BeatEstimator()
    estimator.load_state_dict(load_file(WEIGHTS_PATH))
    return estimator.eval().requires_grad_(False)


def load_beat_estimator() -> BeatEstimator:
    """Return a new estimator with the bundled weights, on the CPU. The file is read once."""
    return copy.deepcopy(_read_beat_estimator())


def find_cine_beats(cine: Cine, sizes: ArrayLike) -> list[tuple[int, int]]:
    """Return the (ED, ES) frames of an uninterrupted ``cine`` with the curve ``sizes`` (T,)."""
    curve = torch.as_tensor(sizes, dtype=torch.float32)[None]
    stretches, cues = torch.zeros_like(curve, dtype=torch.long), make_beat_cues([cine], curve.shape[1])
    with full_precision():
        es_frames = _read_beat_estimator()(curve, None, stretches, cues)
    return [(ed, es) for ed, es in enumerate(es_frames[0].tolist()) if es >= 0]
