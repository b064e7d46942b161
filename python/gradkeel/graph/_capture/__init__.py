"""Running a model, and recording its operators and storages."""
