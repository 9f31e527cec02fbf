"""Makes a model's folder: its manifest, and links to the files of its checkpoint."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, is_offline_mode, snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from fata import _abi
from fata._export.borrowing import build_empty, named_weights
from fata._export.check import check, is_large
from fata._export.checkpoint import (
    INDEX,
    Checkpoint,
    files_by_key,
    saved_shapes,
    stored_shapes,
    weight_files,
)
from fata._export.lengths import Lengths
from fata._export.manifest import TYPE_NAMES, make_manifest
from fata._library import (
    FataError,
    FileError,
    InvalidError,
    UnsupportedError,
    call,
    interruptible,
    take_bytes,
)

MANIFEST_FILE = "fata.manifest"
STAGING = ".fata-export-"
STORED_TYPES = {name.upper(): dtype for dtype, name in TYPE_NAMES.items()}


def resolve(name: str) -> Path:
    """A folder, or the snapshot of a hub id, which is downloaded."""
    if os.path.isdir(name):
        return Path(name)

    def pull(stop: Any) -> bytes:
        folder, progress = ctypes.c_void_p(), _abi.ProgressFn(lambda *_: not stop.is_set())
        call("fata_pull", os.fsencode(name), progress, None, ctypes.byref(folder))
        return take_bytes(folder)

    return Path(os.fsdecode(interruptible(pull)))


def is_quantized(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


@contextlib.contextmanager
def no_progress_bar() -> Iterator[None]:
    before = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def with_code(name: str, folder: Path) -> Path:
    """Fata downloads no code. Given a hub id, transformers would take that of the newest commit."""
    if os.path.isdir(name):
        return folder
    repository, wanted = name.partition("@")[0], ["*.py", "config.json"]
    found = snapshot_download(
        repository, revision=folder.name, allow_patterns=wanted, local_files_only=is_offline_mode()
    )
    return Path(found)


def load(name: str, folder: Path, trust_remote_code: bool) -> Any:
    """The folder's model. It is on the meta device, unless it is small and has plain weights."""
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    try:
        place = with_code(name, folder) if trust_remote_code else folder
        config = AutoConfig.from_pretrained(place, **options)
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
        auto = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
        with torch.device("meta"):
            model = auto.from_config(config, attn_implementation="eager", **options)
        if is_large(model) or is_quantized(model) or not weight_files(folder):
            empty = build_empty(type(model), model.config)
            Checkpoint(empty, stored_shapes(folder)).load_integers(folder)
            return empty
        with no_progress_bar():
            return type(model).from_pretrained(folder, config=model.config, dtype=torch.float32)
    except FataError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UnsupportedError(
                f"{name} has code of its own, which runs only with --trust-remote-code "
                "(trust_remote_code=True)"
            ) from None
        cause = str(error).partition("\n")[0]
        raise InvalidError(f"transformers opens no language model in {name}: {cause}") from error


def checked_text(model: Any, folder: Path) -> str:
    """The manifest of a model whose weights, if it has any, are those in the folder."""
    stored = stored_shapes(folder)
    if not stored and any(folder.glob("pytorch_model*.bin")):
        raise UnsupportedError(f"{folder} has no safetensors; load the model, and export that")
    # A quantised matrix is several tensors, which Fata finds by the name of the plain one.
    shapes = stored if stored and not is_quantized(model) else saved_shapes(model)
    manifest = make_manifest(model, Checkpoint(model, shapes))
    check(model, manifest, Lengths(model, manifest.step), folder)
    dtype = model.config.dtype if model.config.dtype in TYPE_NAMES else torch.bfloat16
    # As in a family, the cache takes the type of the embedding.
    if (first := next(iter(manifest.weights))) in stored:
        dtype = STORED_TYPES.get(files_by_key(folder)[first].get_slice(first).get_dtype(), dtype)
    return manifest.text(dtype)


def manifest_of(name: str, trust_remote_code: bool) -> str:
    folder = resolve(name)
    return checked_text(load(name, folder, trust_remote_code), folder)


def origins(model: Any) -> list[Path]:
    """Where a loaded model may have come from, with no download."""
    name = model.name_or_path
    if not name or os.path.isdir(name):
        return [Path(name)] if name else []
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    configs = sorted(repository.glob("snapshots/*/config.json"), key=lambda x: -x.lstat().st_mtime)
    return [path.parent for path in configs]


def holds_weights(folder: Path, model: Any) -> bool:
    if any(each.is_meta for each in model.parameters()):
        return (folder / "config.json").exists()
    if not all(path.exists() for path in weight_files(folder)):
        return False
    return Checkpoint(model, stored_shapes(folder)).holds(folder, named_weights(model))


def link_files(source: Path, staging: Path, with_weights: bool) -> None:
    for path in source.iterdir():
        is_weights = path.name == INDEX or path.suffix in (".safetensors", ".bin")
        is_skipped = path.name == MANIFEST_FILE or path.name.startswith(".")
        is_model = path.is_file() or path.name == "additional_chat_templates"
        link = staging / path.name
        if is_model and not is_skipped and (with_weights or not is_weights) and not link.exists():
            link.symlink_to(path.resolve())


def stage(model: Any, staging: Path) -> Path | None:
    """Fills the folder with a loaded model's files, and returns the checkpoint that it links to.
    Weights that no checkpoint holds must be saved."""
    places = origins(model)
    source = next((each for each in places if holds_weights(each, model)), None)
    if source is None:
        is_empty = any(each.is_meta for each in model.parameters())
        (model.config if is_empty else model).save_pretrained(staging)
    if places:
        link_files(source or places[0], staging, with_weights=source is not None)
    return source


def entries_of(target: Path) -> list[Path]:
    found = target.iterdir() if target.exists() else ()
    return [each for each in found if not each.name.startswith(STAGING)]


def check_target(target: Path) -> None:
    """Only an earlier export's manifest and links are ever replaced."""
    entries = entries_of(target)
    own = [each for each in entries if not each.is_symlink()]
    if entries and own != [target / MANIFEST_FILE]:
        raise InvalidError(f"{target} holds other files; give an empty folder, or the model's own")


def check_binding(staging: Path) -> None:
    """Has the library read the manifest, and find each of its weights."""
    name = os.fsencode(staging if weight_files(staging) else f"random:{staging}")
    options = _abi.CompileOptions(emit=b"manifest")
    memory, size = ctypes.c_void_p(), ctypes.c_size_t()
    call(
        "fata_compile", name, ctypes.byref(options), ctypes.byref(memory), ctypes.byref(size), None
    )
    take_bytes(memory, size.value)


def write(model: Any, target: Path, staging: Path, trust_remote_code: bool) -> None:
    source: Path | None
    if isinstance(model, str):
        source = resolve(model)
        link_files(source, staging, with_weights=True)
    else:
        source = stage(model, staging)
    is_in_place = source is not None and target.exists() and target.samefile(source)
    if not is_in_place:
        check_target(target)
    if isinstance(model, str) and source:
        model = load(model, source, trust_remote_code)
    try:
        (staging / MANIFEST_FILE).write_text(checked_text(model, staging))
        check_binding(staging)
    except FataError as error:
        raise type(error)(str(error).replace(str(staging), str(source or target))) from error
    target.mkdir(exist_ok=True)
    for path in () if is_in_place else entries_of(target):
        path.unlink()
    for path in [staging / MANIFEST_FILE] if is_in_place else list(staging.iterdir()):
        path.replace(target / path.name)


def export_folder(model: Any, target: Path, trust_remote_code: bool) -> None:
    if not isinstance(model, str) and any(
        type(each).__module__.startswith("peft.") for each in model.modules()
    ):
        raise UnsupportedError("the model has an adapter; merge it, or export its base model")
    try:
        # On the target's file system, from which files can be moved there.
        place = target if target.is_dir() else target.absolute().parent
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=place) as staging:
            write(model, target, Path(staging), trust_remote_code)
    except OSError as error:
        raise error if isinstance(error, FataError) else FileError(str(error)) from None
