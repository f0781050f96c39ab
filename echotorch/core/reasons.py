"""Codes for why measures are withheld. Logic uses the codes; sentences are made only for output."""

from collections.abc import Iterable
from enum import StrEnum, auto
from functools import lru_cache
from typing import SupportsInt


class Reason(StrEnum):
    """A cause for withholding measures. Its value is the stable code stored in files.

    Examples:
        >>> import numpy as np
        >>> result = et.load_model().segment(et.Cine(np.zeros((8, 96, 128))))
        >>> et.Reason.NO_SECTOR in result.reason_codes, et.Reason.NO_SECTOR.value
        (True, 'no_sector')
    """

    VIEW_NEEDS_MODEL = auto()
    NO_SECTOR = auto()
    SEVERAL_PANES = auto()
    STILL = auto()
    NO_MOTION = auto()
    NO_HEART = auto()
    OUTFLOW_TRACT = auto()
    UNKNOWN_VIEW = auto()
    COMPETING_CHAMBERS = auto()
    OUTSIDE_SECTOR = auto()
    APEX_CUT = auto()
    COLOUR_FLOW = auto()
    WALL_NOT_VISIBLE = auto()
    AXIS_TILTED = auto()
    CONTOURS_CROSS = auto()
    POOR_FIT = auto()
    UNCERTAIN = auto()
    NO_CONTRACTION = auto()
    CAVITY_DOES_NOT_SHRINK = auto()
    INTERRUPTED = auto()
    BEATS_DISAGREE = auto()
    VIEWS_DISAGREE = auto()
    SHARED_WARP = auto()
    STARTING = auto()
    FRAMES_MISSING = auto()
    FRAME_RATE_TOO_LOW = auto()
    BEAT_CUT = auto()
    VIEW_NOT_VALIDATED = auto()
    VIEW_NOT_SURE = auto()
    REJECTED = auto()

    @property
    def sentence(self) -> str:
        """The reason as a message for the user."""
        return _SENTENCES[self]

    @property
    def bit(self) -> int:
        """This reason's value in a ``reason_mask``: 2 to the power of its index in the enumeration."""
        return _BITS[self]

    @classmethod
    def to_mask(cls, reasons: Iterable["Reason"]) -> int:
        """Encode ``reasons`` as a ``reason_mask``."""
        return sum({reason.bit for reason in reasons})

    @classmethod
    def from_mask(cls, mask: SupportsInt) -> tuple["Reason", ...]:
        """Decode one loop's ``reason_mask``, given as an integer or a tensor of one element.

        Examples:
            >>> [reason.value for reason in et.Reason.from_mask(0b100010)]
            ['no_sector', 'no_heart']
        """
        return _decode_mask(int(mask))


# Exported programs depend on these values, so a new reason goes at the end of the enumeration.
_BITS = {reason: 1 << index for index, reason in enumerate(Reason)}


@lru_cache(1024)
def _decode_mask(mask: int) -> tuple[Reason, ...]:
    return tuple(reason for reason, bit in _BITS.items() if mask & bit)


_SENTENCES = {
    Reason.VIEW_NEEDS_MODEL: "the named view needs a model trained for it",
    Reason.NO_SECTOR: "no ultrasound sector was found",
    Reason.SEVERAL_PANES: "the screen shows several panes; name the pane to measure",
    Reason.STILL: "the picture is a still",
    Reason.NO_MOTION: "the picture does not move",
    Reason.NO_HEART: "no heart is in view",
    Reason.OUTFLOW_TRACT: "an outflow tract may be in view, as in a three- or five-chamber or off-axis plane",
    Reason.UNKNOWN_VIEW: "the picture is not a view of the kind that the model was trained on",
    Reason.COMPETING_CHAMBERS: "two chambers look like the left ventricle, and neither clearly is",
    Reason.OUTSIDE_SECTOR: "the ventricle lies mostly outside the sector",
    Reason.APEX_CUT: "the apex is cut off by the edge of the picture",
    Reason.COLOUR_FLOW: "colour Doppler covers the cavity; use a loop without it",
    Reason.WALL_NOT_VISIBLE: "too little of the wall is visible",
    Reason.AXIS_TILTED: "the long axis does not point at the probe",
    Reason.CONTOURS_CROSS: "the contours cross",
    Reason.POOR_FIT: "the fitted ventricle disagrees with the picture",
    Reason.UNCERTAIN: "the wall is too unclear for an ejection fraction of any use",
    Reason.NO_CONTRACTION: "the clip does not show both turning points of a contraction; declare ED and ES",
    Reason.CAVITY_DOES_NOT_SHRINK: "the cavity is no smaller at the declared ES than at ED",
    Reason.INTERRUPTED: "the picture freezes, cuts or changes depth before any beat is complete",
    Reason.BEATS_DISAGREE: "the beats differ far more than the heart's rhythm explains",
    Reason.VIEWS_DISAGREE: "the two views' ejection fractions are too far apart for one heart",
    Reason.SHARED_WARP: "one warp for the whole cycle cannot measure this heart's contraction",
    Reason.STARTING: "too few frames have been seen yet",
    Reason.FRAMES_MISSING: "frames are missing at the beat's largest or smallest size",
    Reason.FRAME_RATE_TOO_LOW: "too few frames a second to show a beat's largest and smallest size",
    Reason.BEAT_CUT: "the looped file's ends cut this beat",
    Reason.VIEW_NOT_VALIDATED: "the model has no labels for this view, so a reader must accept the contours",
    Reason.VIEW_NOT_SURE: "the picture may be of another view; name the right one",
    Reason.REJECTED: "a reader rejected the loop",
}


class Review(StrEnum):
    """The review status of a loop. ``edited`` covers any change to a contour, a frame or the view."""

    AUTOMATIC = auto()
    ACCEPTED = auto()
    EDITED = auto()
    REJECTED = auto()

    @classmethod
    def summarize(cls, reviews: Iterable[str]) -> str:
        """Join the distinct statuses in ``reviews``, for example as ``automatic and edited``."""
        distinct = set(reviews)
        return " and ".join(review for review in cls if review in distinct)


class QualityFlagsMixin:
    """Mixin for results whose measures are withheld if they have ``reason_codes``."""

    reason_codes: tuple[Reason, ...]

    @property
    def reasons(self) -> tuple[str, ...]:
        """The message for each of ``reason_codes``."""
        return tuple(code.sentence for code in self.reason_codes)

    @property
    def reliable(self) -> bool:
        """Whether the measures are reported."""
        return not self.reason_codes
