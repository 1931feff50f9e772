"""The pretrained LM: the seam into its attention, the probe, and all that differs between families."""
