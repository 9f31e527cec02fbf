"""Calls a built graph on the tensors of PyTorch, NumPy or another library."""
