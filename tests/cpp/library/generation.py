"""The C++ example gives eager's greedy tokens, with no NVRTC.

python generation.py GENERATE distilgpt2|llama [gpu]
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

SKIPPED = 77
NEW_TOKENS = 4


def distilgpt2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        print(f"the model cannot be downloaded: {error}")
        sys.exit(SKIPPED)
    return model, [7454, 2402, 257]  # "Once upon a"


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2
    )
    return transformers.LlamaForCausalLM(config).to(torch.float16), [5, 17, 99]


def greedy(model, tokens):
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-NEW_TOKENS:]


def main(generate, name, place="emulator"):
    model, prompt = {"distilgpt2": distilgpt2, "llama": llama}[name]()
    expected = greedy(model.eval(), prompt)
    example = runpy.run_path(Path(__file__).parents[3] / "examples/cpp/save_language_model.py")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("WARPWELD_CACHE_DIR", folder)
        path = Path(folder, "model.ww")
        example["save"](
            model, path, capacity=8, prompt_length=len(prompt), arch=None if place == "gpu" else "sm_90"
        )
        without_nvrtc = {"WARPWELD_NVRTC": f"{folder}/missing.so"} if place == "emulator" else {}
        command = [generate, place, path, *map(str, [NEW_TOKENS, *prompt])]
        printed = subprocess.check_output(command, env=os.environ | without_nvrtc, text=True)
    print(f"eager: {expected}\nC++: {printed}")
    sys.exit([int(word) for word in printed.split()] != expected)


if __name__ == "__main__":
    main(*sys.argv[1:])
