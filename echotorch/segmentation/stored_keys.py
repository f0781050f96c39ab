"""The keys of model files and of an exported program's output, as mappings from field name to key.

A key never changes. To rename a field, replace its entry, as in ``| {"new_field": "stored_key"}``. A
network's keys are those of its ``state_dict``, and a shape model's are in `ShapeModel.to_tensors`.
"""


def _map_to_same_names(names: str) -> dict[str, str]:
    """Return the mapping for the whitespace-separated fields ``names``, each of which equals its key."""
    return {name: name for name in names.split()}


NETWORK_GROUPS = "scout", "tissue"  # the key prefixes of the localiser and of the tissue network

ATLAS_KEYS = _map_to_same_names("basis modes points mean log_spread slope textures")
LEVEL_KEYS = _map_to_same_names("halvings band pitch modes weight iterations")
ERROR_MODEL_KEYS = _map_to_same_names("intercept slope single_plane biplane")
SETTINGS_KEYS = _map_to_same_names(
    """
    levels floor key_frames passes stiffness smoothing tolerance loop_agreement frame_agreement errors
    """
)
OUTPUT_KEYS = _map_to_same_names(
    """
    endocardium epicardium atrium confidence epicardial_confidence sizes atrial_sizes agreement inside
    apex_inside atrium_inside indecision uprightness crossing match likeness zoom change view
    view_probabilities no_heart rival mirrored handedness apex_down sector sector_found moving panes
    ejection_fraction ejection_fraction_margin ejection_fraction_spread edv esv global_strain
    contour_strain atrial_volume atrial_emptying_fraction left_mapse right_mapse reliable reason_mask
    typical_frames es_frames volumes beat_ejection_fractions beat_margins expected_dice frame_mask
    interrupted atrium_cut is_matched calibration cavity_extents regional
    """
)
