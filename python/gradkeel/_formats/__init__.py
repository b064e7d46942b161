"""Versioned reading and writing, and keeping what earlier releases saved readable."""

from gradkeel._formats.json_files import JsonFormat
from gradkeel._formats.migrations import Migration, migrate
from gradkeel._formats.moved import serve_old_names
from gradkeel._formats.records import read_record, read_value

__all__ = ["JsonFormat", "Migration", "migrate", "read_record", "read_value", "serve_old_names"]
