"""Building models from labelled loops, and scoring them."""
