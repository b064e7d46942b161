"""Integrations with trainers and loggers. Import the module for the library that you use."""
