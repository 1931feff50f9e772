"""What a row says, and the words in which texts say it. Steering and verdicts both build on this."""
