"""The torch.compile back end. Only this package and _call_torch import PyTorch."""
