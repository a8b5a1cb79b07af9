"""One reader per input format. The table readers return columns, and leave their roles to the caller."""
