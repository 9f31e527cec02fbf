"""Makes a manifest of a transformers model, from the model's own code (docs/adding-a-model.md).

    model ─> trace ─> ATen graph ─> lowering ─> program ─> translate ─> terms ─> text

Only one token of one request is traced. `text` then gives each value an axis of rows, so that no
row can read another."""
