"""Comparing methods, collecting ratings, and scoring texts or a plain LM from elsewhere."""
