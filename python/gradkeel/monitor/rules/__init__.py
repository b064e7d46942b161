"""Reading a step's columns, and turning what is wrong in them into alerts and health."""
