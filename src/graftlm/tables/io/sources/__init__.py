"""Where a table's rows lie: in a file, in several, in a folder of some layout, or on another machine."""
