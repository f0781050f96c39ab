"""Clinical measures of loops, stages and studies, computed from segmentation results."""
