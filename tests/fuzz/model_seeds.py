"""Writes the kept models, and their graphs and manifests, into a folder for model_fuzzer."""

import shutil
import sys
from pathlib import Path

import safetensors

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for model in (Path(__file__).parents[1] / "python" / "models").glob("*.ww"):
    shutil.copy(model, folder)
    with safetensors.safe_open(model, "numpy") as file:
        for part in ("graph", "manifest"):
            (folder / f"{model.stem}.{part}").write_bytes(file.get_tensor(f"warpweld/{part}").tobytes())
