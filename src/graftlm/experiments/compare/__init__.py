"""Several methods or settings on one split and budget, beside two floors."""
