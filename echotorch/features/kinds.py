"""The kinds of features, by their names in the API and in model files."""

from echotorch.features.gaussianised import GaussianisedFeatures
from echotorch.features.intensity import IntensityFeatures
from echotorch.features.observation import Features
from echotorch.features.radon import RadonFeatures

# The kinds without trainable parameters.
FIXED_FEATURES: dict[str, type[Features]] = {
    "gaussianised": GaussianisedFeatures,
    "intensity": IntensityFeatures,
    "radon": RadonFeatures,
}


def get_feature_kind(features: Features) -> str:
    """Return the name of ``features``: ``intensity``, ``gaussianised``, ``radon`` or ``learned``."""
    return next((name for name, kind in FIXED_FEATURES.items() if type(features) is kind), "learned")
