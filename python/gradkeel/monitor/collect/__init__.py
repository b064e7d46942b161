"""Taking each step's measurements, as named columns with a value for each layer."""
