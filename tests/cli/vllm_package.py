"""What `limpet up` reads of an installed vLLM. It must never be imported."""

TAKES_CONNECTORS = {
    "vllm/multimodal/media/__init__.py": "from .connector import MEDIA_CONNECTOR_REGISTRY"
}


def write_vllm_package(packages, version, files=None):
    for name, text in {
        "vllm/__init__.py": "raise ImportError",
        "vllm-0.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n",
        **(files or {}),
    }.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
