"""The step of the commonest LM families in C, for a CPU: exact in float32, or with int8 weights."""
