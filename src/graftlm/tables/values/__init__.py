"""What a cell's text stands for: a number, a date, a mark or a text."""
