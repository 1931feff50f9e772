"""From a table and settings to trained weights."""
