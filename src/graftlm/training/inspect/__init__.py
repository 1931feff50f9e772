"""What training would make of a table, found without loading weights."""
