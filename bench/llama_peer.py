"""llama.cpp as a peer: built for this processor, and run in a process of its own."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE = "llama-cpp-python==0.3.38"
FOLDER = Path(__file__).parent.parent / "build/installs"

_ONLY_AVX2 = ("NATIVE=OFF", *(f"{each}=ON" for each in ("AVX", "AVX2", "BMI2", "F16C", "FMA")))


def installed(only_avx2: bool) -> Path:
    """Returns a folder with the package, which pip compiles once. Ready-made builds lack AVX."""
    folder = FOLDER / f"{PACKAGE.replace('==', '-')}-{'avx2' if only_avx2 else 'native'}"
    if not folder.exists():
        print("Compiling llama.cpp, which takes several minutes.", flush=True)
        options = ["-DLLAVA_BUILD=OFF", *(f"-DGGML_{each}" for each in _ONLY_AVX2 if only_avx2)]
        install = ("pip", "install", "--quiet", "--no-cache-dir", "--no-deps", "--target", folder)
        command = [sys.executable, "-m", *map(str, install), PACKAGE, "diskcache"]
        subprocess.run(command, env={**os.environ, "CMAKE_ARGS": " ".join(options)}, check=True)
    return folder


def save_as_gguf(model: Any, path: Path) -> None:
    """Writes a Llama of transformers, with float16 matrices and no tokenizer."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "tokenizer_model": "no_vocab",
        "vocab_size": config.vocab_size,
    }
    for name, value in settings.items():
        getattr(file, f"add_{name}")(value)
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = weight.data.float() if weight.dim() == 1 else weight.data.half()
        file.add_tensor(f"{renamed[name.removesuffix('.weight')]}.weight", stored.numpy())
    for part in ("header", "kv_data", "tensors"):
        getattr(file, f"write_{part}_to_file")()
    file.close()


@contextmanager
def serving(folder: Path, path: Path, kind: str, threads: int) -> Iterator[Callable[..., float]]:
    """Yields time(sequences, tokens of each, steps), for the model in a type such as Q4_0."""
    command = [sys.executable, __file__, str(path), kind, str(threads)]
    variables, pipe = {**os.environ, "PYTHONPATH": str(folder)}, subprocess.PIPE
    with (
        (log := path.with_suffix(".log")).open("w") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=variables
        ) as server,
    ):

        def seconds(*sizes: int) -> float:
            print(*sizes, file=server.stdin, flush=True)
            if not (server.stdout and (answer := server.stdout.readline())):
                raise SystemExit(f"llama.cpp failed:\n{log.read_text(errors='replace')[-2000:]}")
            return float(answer)

        yield seconds


def _timed(lib: Any, model: Any, threads: int, sequences: int, length: int, steps: int) -> float:
    """Returns the seconds for logits of each sequence's last token at each step. It picks none."""
    wishes = lib.llama_context_default_params()
    wishes.n_ctx, wishes.n_seq_max = sequences * length * steps, sequences
    wishes.n_threads = wishes.n_threads_batch = threads
    context = lib.llama_init_from_model(model, wishes)
    batch = lib.llama_batch_init(sequences * length, 0, 1)
    batch.n_tokens = sequences * length
    for index in range(batch.n_tokens):
        batch.token[index], batch.logits[index] = 100 + index, (index + 1) % length == 0
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, index // length

    def run(count: int) -> float:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        began = time.perf_counter()
        for step in range(count):
            for index in range(batch.n_tokens):
                batch.pos[index] = step * length + index % length
            if lib.llama_decode(context, batch) or not lib.llama_get_logits_ith(context, -1):
                raise SystemExit("llama_decode() failed.")
        return time.perf_counter() - began

    run(1)  # Its buffers are new.
    seconds = run(steps)
    lib.llama_batch_free(batch)
    lib.llama_free(context)
    return seconds


def _serve(path: str, kind: str, threads: int) -> None:
    import llama_cpp as lib

    lib.llama_backend_init()
    wishes, packed = lib.llama_model_quantize_default_params(), f"{path}.packed".encode()
    wishes.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if lib.llama_model_quantize(path.encode(), packed, ctypes.byref(wishes)):
        raise SystemExit("llama_model_quantize() failed.")
    model = lib.llama_model_load_from_file(packed, lib.llama_model_default_params())
    for line in sys.stdin:
        print(_timed(lib, model, threads, *map(int, line.split())), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], int(sys.argv[3]))
