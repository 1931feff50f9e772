"""What training minimises. A new file here that registers an `Objective` is found by itself."""
