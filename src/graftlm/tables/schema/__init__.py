"""What a table's columns are: inputs and targets, and of which kind."""
