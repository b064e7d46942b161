"""Versioned reading and writing, and keeping what earlier releases saved readable."""

from gradkeel._formats.json_files import JsonFormat
from gradkeel._formats.migrations import Migration, migrate
from gradkeel._formats.moved import serve_old_names

__all__ = ["JsonFormat", "Migration", "migrate", "serve_old_names"]
