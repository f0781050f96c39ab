"""From a cine to the feature maps that the atlas is fitted to."""
