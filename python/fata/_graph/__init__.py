"""Builds, compiles and calls tensor programs, for Mirage's interfaces and for torch.compile."""
