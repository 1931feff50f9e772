"""Running a trained model: the engine and its runners, and the generation, scoring and table jobs on top of them."""
