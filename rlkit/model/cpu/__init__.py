"""All that is tuned to a processor."""
