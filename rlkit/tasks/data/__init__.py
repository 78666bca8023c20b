"""Reading tasks: from bytes to rows, from rows to tasks, and from sources to a table."""
