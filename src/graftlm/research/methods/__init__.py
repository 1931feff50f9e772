"""The rivals of pseudo-self attention that the papers compare it with."""
