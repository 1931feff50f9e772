"""The paper's baselines and experiments. Nothing here is imported until it is asked for by name."""
