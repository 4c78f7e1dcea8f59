"""Camera configuration and zone geometry."""
