"""A result as a table and a verdict, and run folders as a self-contained HTML page."""
