"""The parts of segment3d.py. Bad input ends the program with its cause and a remedy."""
