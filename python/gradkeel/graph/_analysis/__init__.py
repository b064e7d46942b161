"""The analyses of a finished graph."""

# Pickles of the first release look for it here.
from gradkeel.graph._analysis.result import GraphAnalysis as GraphAnalysis
