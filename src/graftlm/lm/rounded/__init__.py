"""An LM whose matrices are rounded to int8 or int4, and are multiplied by the C kernel."""
