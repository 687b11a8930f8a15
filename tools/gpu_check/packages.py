"""The Python packages that the bundle carries, since the GPU machine may have no network."""

# What DeepSpeed and its stock build need, with the module that each package provides.
REQUIRED = {
    **{
        name: name for name in ("einops", "hjson", "msgpack", "ninja", "psutil", "pydantic", "tqdm")
    },
    "py-cpuinfo": "cpuinfo",
    "setuptools": "setuptools",
}

# For the tests of LoRA. They need nothing more than torch and transformers bring.
CLIENTS = ("accelerate==1.16.0", "peft==0.22.0")

# Stock DeepSpeed cannot inject into a recent transformers.
OLDER_TRANSFORMERS = (
    *("transformers==4.36.2", "tokenizers==0.15.2", "huggingface-hub==0.36.2"),
    *("requests", "certifi", "charset-normalizer", "idna", "urllib3"),
)
