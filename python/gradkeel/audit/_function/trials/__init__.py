"""Cases for the faults that an ordinary example hides, each kind in a module of its own."""
