"""hipDNN's binary and JSON formats."""
