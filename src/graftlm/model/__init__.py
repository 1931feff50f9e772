"""The input columns and a method as one model, and the steps from a table's cells to a batch for it."""
