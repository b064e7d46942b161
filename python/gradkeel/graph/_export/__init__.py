"""A graph in other formats: JSON and Graphviz's DOT."""
