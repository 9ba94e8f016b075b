"""TFRecord framing, for any payload."""
