"""Operations on raw frames: sector detection, redaction and frame-to-frame continuity."""
