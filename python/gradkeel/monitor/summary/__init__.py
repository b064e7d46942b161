"""A whole run in brief, for its page and for a terminal."""
