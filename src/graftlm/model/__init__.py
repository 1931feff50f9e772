"""The encoders and a method as one model, and the two things done with it: scoring and writing."""
