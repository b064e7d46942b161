"""The parts of a diagnosis that involve other ranks."""
