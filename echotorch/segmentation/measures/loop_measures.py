"""Global measures of a batch of loops, from their contours and beats.

The module calls this for its batch, and an edited `Segmentation` for itself as a batch of one.
"""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from echotorch.core.measures import compute_ejection_fraction
from echotorch.core.quantiles import compute_quantile, replace_nan
from echotorch.segmentation.output import Values
from echotorch.segmentation.quality.uncertainty import compute_error_scale
from echotorch.shape.arc_length import close_line
from echotorch.shape.atrium import compute_annular_excursion
from echotorch.shape.beat_frames import BeatFrames
from echotorch.shape.strain import check_tracking, compute_systolic_match, percent_change
from echotorch_kernels.constants import constant
from echotorch_kernels.contours import length

# Where the atrium's extremes are searched for, in quarters of systole from ED and ES. Up to 67 frames of
# systole, these positions include every frame.
_ATRIAL_OFFSETS = tuple(index / 16 for index in range(-16, 17))


class LoopGeometry(NamedTuple):
    """What the measures read of B loops. Contours are in pixel widths along both axes.

    Attributes:
        endocardium: (B, T, P, 2).
        lengths: the number of frames in each loop, (B,).
        sizes: as in `Output`, (B, T).
        atrial_sizes: likewise; ``None`` without an atrium, and NaN for a loop whose atrium is cut.
        pixel_width: in mm, (B,); NaN if unknown.
        expected_dice: (B, T); NaN without an error model.
        match: (B, T, P); 0 for a loop whose contours do not follow the speckle.
        closed: whether the contours are rings.
    """

    endocardium: Tensor
    lengths: Tensor
    sizes: Tensor
    atrial_sizes: Tensor | None
    pixel_width: Tensor
    expected_dice: Tensor
    match: Tensor
    closed: bool


class MeasureValues(NamedTuple, Generic[Values]):
    """The fields of `Output` with the same names, but not withheld where a loop is unreliable."""

    ejection_fraction: Values
    ejection_fraction_margin: Values
    ejection_fraction_spread: Values
    edv: Values
    esv: Values
    global_strain: Values
    contour_strain: Values
    atrial_volume: Values
    atrial_emptying_fraction: Values
    left_mapse: Values
    right_mapse: Values
    typical_frames: Values
    sizes: Values
    volumes: Values
    beat_ejection_fractions: Values
    beat_margins: Values


SCALAR_COUNT = MeasureValues._fields.index("typical_frames")  # the fields before this one are (B,)


def _find_atrial_extremes(atrial_sizes: Tensor, lengths: Tensor, beats: BeatFrames) -> Tensor:
    """Return the frames (B, N, 2) of each beat's largest and smallest atrium.

    The atrium fills until the mitral valve opens and is emptiest as it closes, so these lie near ES and ED.
    """
    radii = (beats.count_steps() // 4)[..., None, None]
    offsets = (radii * constant(_ATRIAL_OFFSETS, atrial_sizes)).round().long()
    candidates = (beats.frames.flip(2)[..., None] + offsets).relu().minimum(lengths[:, None, None, None] - 1)
    sizes = atrial_sizes.gather(1, candidates.flatten(1)).view_as(candidates)
    best = (sizes * constant((1, -1), sizes, (2, 1))).argmax(3, keepdim=True)
    return candidates.gather(3, best)[..., 0]


def compute_loop_measures(
    loops: LoopGeometry, beats: BeatFrames, margin_factor: float
) -> MeasureValues[Tensor]:
    """Measure each beat, and take the medians over beats.

    A short axis gives its area change in the fields of the ejection fraction, and no volumes.

    Args:
        loops: the contours.
        beats: the contractions to measure.
        margin_factor: `ErrorModel.single_plane`.
    """
    millilitres = (loops.pixel_width**3 * (torch.nan if loops.closed else 1e-3))[:, None]
    volumes = loops.sizes * millilitres
    perimeters = length(close_line(loops.endocardium, loops.closed, 2))
    per_frame = torch.stack([loops.sizes, volumes, perimeters, loops.expected_dice], 2)
    sizes, beat_volumes, beat_perimeters, dice = beats.gather_values(per_frame).unbind(3)
    per_beat = {
        "ejection_fraction": compute_ejection_fraction(*sizes.unbind(2)),
        "ejection_fraction_margin": margin_factor * compute_error_scale(dice),
        "edv": beat_volumes[..., 0],
        "esv": beat_volumes[..., 1],
        "contour_strain": percent_change(*beat_perimeters.unbind(2)),
    }
    atrial_frames = beats.frames
    if loops.atrial_sizes is not None:
        atrial_frames = _find_atrial_extremes(loops.atrial_sizes, loops.lengths, beats)
        largest, smallest = BeatFrames(atrial_frames, beats.valid).gather_values(loops.atrial_sizes).unbind(2)
        hinges_and_apex = loops.endocardium[:, :, :: loops.endocardium.shape[2] // 2]
        excursions = compute_annular_excursion(*beats.gather_values(hinges_and_apex).unbind(2))
        # A cut atrium may mean a cut annulus, so its NaN withholds the excursions too.
        excursions = excursions * (loops.pixel_width[:, None] + 0 * largest)[..., None]
        per_beat["atrial_volume"] = largest * millilitres
        per_beat["atrial_emptying_fraction"] = compute_ejection_fraction(largest, smallest)
        per_beat["left_mapse"], per_beat["right_mapse"] = excursions.unbind(2)
    table = beats.mask_values(torch.stack(list(per_beat.values()), 1))
    medians = dict(zip(per_beat, compute_quantile(table).unbind(1), strict=True))
    fractions, beat_count = table[:, 0], beats.valid.sum(1, keepdim=True)

    deviations = fractions - fractions.nansum(1, keepdim=True) / beat_count
    cycle_count = (beat_count - 1).relu()
    spread = ((deviations * deviations).nansum(1, keepdim=True) / cycle_count).sqrt()[:, 0]
    # Of two middle beats, the typical one is the deeper.
    typical_slot = replace_nan(-fractions).argsort(dim=1, stable=True).gather(1, cycle_count // 2)
    typical_frames = torch.cat([beats.frames, atrial_frames], 2).gather(
        1, typical_slot[..., None].expand(-1, 1, 4)
    )

    strain = medians.pop("contour_strain")
    strain = strain.masked_fill(strain >= 0, torch.nan)
    is_lost, is_short = check_tracking(compute_systolic_match(loops.match, beats), beats)
    if loops.atrial_sizes is None:
        atrial_names = "atrial_volume", "atrial_emptying_fraction", "left_mapse", "right_mapse"
        medians.update(dict.fromkeys(atrial_names, torch.full_like(strain, torch.nan)))
    return MeasureValues(
        **medians,
        ejection_fraction_spread=spread,
        global_strain=strain.masked_fill(is_lost | is_short, torch.nan),
        contour_strain=strain,
        typical_frames=typical_frames[:, 0],
        sizes=loops.sizes,
        volumes=volumes,
        beat_ejection_fractions=fractions,
        beat_margins=table[:, 1],
    )
