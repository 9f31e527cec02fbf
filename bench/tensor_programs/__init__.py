"""The parts of bench/programs.py."""
