"""The names that Mirage's scripts take from mirage.mpk."""

from fata._library import UnsupportedError
from fata._mirage.persistent.kernel import PersistentKernel

__all__ = ["PersistentKernel", "spec_decode_class"]


def spec_decode_class(spec_decode: str | None, ngram_size: int = 0, spec_length: int = 0) -> None:
    """The spec_decode_config of a PersistentKernel, which takes only None."""
    if spec_decode is not None:
        raise UnsupportedError(
            f"spec_decode is {spec_decode!r}, but a PersistentKernel has no drafts"
        )
