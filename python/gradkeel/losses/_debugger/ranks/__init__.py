"""What a diagnosis does about the other ranks."""
