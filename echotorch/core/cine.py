"""A cine loop: grey frames and their acquisition metadata."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError
from echotorch.core.grey import FlowCounter, convert_rgb_to_grey, to_uint8

if TYPE_CHECKING:
    from torch import Tensor

MIN_SIDE = 8
MAX_SIDE = 8192
MAX_FRAMES = 20_000
MAX_PIXELS = 4 * 2**30


@dataclass(frozen=True, eq=False)
class Cine:
    """Frames of one acquisition. ``None`` always means unknown.

    The constructor takes any array-like for ``frames``: (H, W), (T, H, W), or either in RGB, of any
    real type. A uint8 (T, H, W) array is kept without a copy, and such a tensor on a GPU stays there
    until ``frames`` is read. One number for ``spacing`` is a pixel's width.

    Attributes:
        frames: grey levels, uint8 (T, H, W).
        spacing: pixel size (x, y) in mm.
        times: seconds from the first frame, (T,).
        aspect: a pixel's height over its width. It follows from ``spacing`` where that is known.
        r_waves: R-wave times on the clock of ``times``.
        ed: the frame that the source declares to be end-diastole.
        es: the frame that the source declares to be end-systole.
        notes: what a reader ignored and why, such as a calibration that cannot be right.
        flow: the fraction of frames in which colour was replaced by blood, at every fourth row and column:
            ``flow[y // 4, x // 4]``. Coloured text and traces count too. ``None`` for a loop without any.
        small_animal: accept a spacing that makes the heart far smaller than a newborn's.
        regions: where ``spacing`` applies, each (left, top, right, bottom) in pixels; empty for everywhere.
        heart_rate: as the scanner recorded it, in beats a minute.
        affine: from indices (x, y, frame, 1) to NIfTI's world coordinates, (4, 4), if the file is a volume
            that states it. It is used only to align masks and moving images with these frames.

    Examples:
        >>> import numpy as np
        >>> cine = et.Cine(np.zeros((10, 64, 80), np.uint8), spacing=0.5, times=np.arange(10) / 50)
        >>> cine.frames.shape, cine.spacing
        ((10, 64, 80), (0.5, 0.5))
    """

    frames: NDArray[np.uint8]
    spacing: tuple[float, float] | None = None
    times: NDArray[np.float64] | None = None
    aspect: float = 1.0
    r_waves: NDArray[np.float64] | None = None
    ed: int | None = None
    es: int | None = None
    notes: tuple[str, ...] = ()
    flow: NDArray[np.float32] | None = None
    small_animal: bool = False
    regions: tuple[tuple[int, int, int, int], ...] = ()
    heart_rate: float | None = None
    affine: NDArray[np.float64] | None = None

    def __post_init__(self) -> None:
        counter = FlowCounter()
        frames = self.frames if is_gpu_frames(self.frames) else convert_to_grey_frames(self.frames, counter)
        check_size(*frames.shape)
        spacing, aspect = validate_spacing(self.spacing, self.aspect)
        times, r_waves = _validate_times(self.times, self.r_waves, len(frames))
        ed, es = validate_ed_es(self.ed, self.es, len(frames))
        if self.heart_rate is not None and not (
            isinstance(self.heart_rate, Real) and 0 < self.heart_rate < np.inf
        ):
            raise InputError(f"heart_rate must be a positive number, not {self.heart_rate!r}")
        vars(self).update(
            frames=frames, spacing=spacing, aspect=aspect, times=times, r_waves=r_waves, ed=ed, es=es
        )
        if self.flow is None:
            vars(self)["flow"] = counter.compute_fractions(len(frames))
        if is_gpu_frames(frames):
            vars(self)["pixels"] = vars(self).pop("frames")

    @cached_property
    def pixels(self) -> "Tensor":
        """The frames as a uint8 tensor (T, H, W) on their own device. It may share their memory."""
        import torch

        return torch.from_numpy(np.require(self.frames, requirements="W"))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "frames" or "pixels" not in vars(self):
                raise AttributeError(f"'Cine' object has no attribute {name!r}")
            return vars(self).setdefault(name, self.pixels.cpu().numpy())


def is_gpu_frames(frames: Any, axes: int = 3) -> bool:
    """Return whether ``frames`` is a uint8 GPU tensor (..., H, W) with ``axes`` dimensions."""
    if getattr(frames, "is_cpu", True):
        return False
    return bool(str(frames.dtype) == "torch.uint8" and frames.ndim == axes and frames.shape[-1] >= MIN_SIDE)


def check_size(frame_count: int, height: int, width: int) -> None:
    """Raise `InputError` if a loop of this shape is empty, too small or over the size limits."""
    size = f"{frame_count:,} frames of {width:,} x {height:,} pixels"
    if min(frame_count, height, width) < 1:
        raise InputError(f"the loop is empty: {size}")
    if max(height, width) > MAX_SIDE or frame_count > MAX_FRAMES or frame_count * height * width > MAX_PIXELS:
        raise InputError(
            f"{size} is over the limit of {MAX_SIDE:,} pixels a side, {MAX_FRAMES:,} frames "
            f"and {MAX_PIXELS >> 30} GiB"
        )
    if min(height, width) < MIN_SIDE:
        raise InputError(f"{size} is too small: a frame needs {MIN_SIDE} pixels a side")


def to_channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of ``array`` as (T, H, W, C), with 1, 3 or 4 channels, and check its size."""
    shape, channel_counts = array.shape, (1, 3, 4)
    if array.ndim in (2, 3) and not (array.ndim == 3 and shape[-1] in channel_counts):
        array = array[..., None]
    if array.ndim == 3:
        array = array[None]
    if array.ndim == 4 and array.shape[-1] not in channel_counts:
        array = np.moveaxis(array, 1, -1)
    if array.ndim != 4 or array.shape[-1] not in channel_counts:
        raise InputError(f"frames must be (H, W), (T, H, W) or (T, H, W, 3), not {shape}")
    check_size(*array.shape[:3])
    return array


def convert_to_grey_frames(frames: Any, counter: FlowCounter | None = None) -> NDArray[np.uint8]:
    """Convert ``frames``, in any form that `Cine` accepts, to uint8 (T, H, W).

    Args:
        counter: accumulates the colour flow of RGB frames.
    """
    if hasattr(frames, "detach"):  # a torch tensor; NumPy has no bfloat16
        frames = frames.detach().cpu()
        frames = frames.float() if frames.is_floating_point() else frames
    try:
        array = np.asarray(frames)
    except ValueError:
        raise InputError("frames must all have the same size") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"frames must be an array of real numbers, not of {array.dtype}")
    if array.dtype == np.uint8 and array.ndim == 3 and array.shape[-1] >= MIN_SIDE:
        check_size(*array.shape)
        return np.ascontiguousarray(array)
    levels = to_uint8(to_channels_last(array)[..., :3])
    if levels.shape[-1] == 1:
        return np.ascontiguousarray(levels[..., 0])
    return np.stack([convert_rgb_to_grey(frame, counter) for frame in levels])


def _validate_vector(value: Any, name: str) -> NDArray[np.float64]:
    try:
        numbers = np.atleast_1d(np.asarray(value, dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numeric, not {value!r:.40}") from None
    if numbers.ndim != 1:
        raise InputError(f"{name} must be a number or a flat list, not of shape {numbers.shape}")
    if not (is_finite := np.isfinite(numbers)).all():
        raise InputError(f"{name} must be finite, not {numbers[~is_finite][0]}")
    return numbers


def validate_spacing(spacing: Any, aspect: Any = 1.0) -> tuple[tuple[float, float] | None, float]:
    """Return the validated spacing (x, y) in mm, or ``None``, and the corresponding pixel aspect.

    Args:
        spacing: (x, y), a pixel's width, or ``None``.
        aspect: pixel height over width. It is ignored if ``spacing`` has two values.
    """
    ratio = _validate_vector(aspect, "aspect").tolist()
    if len(ratio) != 1 or ratio[0] <= 0:
        raise InputError(f"aspect must be one positive number, not {ratio}")
    if spacing is None:
        return None, ratio[0]
    sizes = _validate_vector(spacing, "spacing").tolist()
    if len(sizes) not in (1, 2) or min(sizes) <= 0:
        raise InputError(f"spacing must be one positive number or (x, y), in mm, not {sizes}")
    x, y = sizes if len(sizes) == 2 else (sizes[0], sizes[0] * ratio[0])
    return (x, y), y / x


def _validate_times(
    times: Any, r_waves: Any, frame_count: int
) -> tuple[NDArray[np.float64] | None, NDArray[np.float64] | None]:
    """Validate the frame and R-wave times, and shift both so that the first frame is at zero."""
    start = 0.0
    if times is not None:
        times = _validate_vector(times, "times")
        if len(times) != frame_count:
            raise InputError(f"there are {len(times)} times for {frame_count} frames")
        if (indices := np.flatnonzero(np.diff(times) <= 0)).size:
            raise InputError(f"times must increase from frame to frame, but do not after frame {indices[0]}")
        start = times[0]
        times = times - start
    if r_waves is not None:
        r_waves = np.unique(_validate_vector(r_waves, "r_waves")) - start
    return times, r_waves


def validate_ed_es(ed: Any, es: Any, frame_count: int) -> tuple[int | None, int | None]:
    """Validate the ``ed`` and ``es`` indices of a loop of ``frame_count`` frames. Both may be ``None``."""
    if ed is None and es is None:
        return None, None
    if ed is None or es is None:
        raise InputError(f"give both ed and es, or neither: ed is {ed!r}, and es is {es!r}")
    for name, frame in (("ed", ed), ("es", es)):
        if isinstance(frame, bool) or np.ndim(frame) or frame not in range(frame_count):
            raise InputError(
                f"{name} must be a whole frame number from 0 to {frame_count - 1}, not {frame!r}"
            )
    if ed == es:
        raise InputError(f"ed and es must be different frames, but both are {ed}")
    return int(ed), int(es)
