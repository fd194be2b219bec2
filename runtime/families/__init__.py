"""The model families. Each maps a GGUF header or a config.json to a Design, from which a spec is built."""

from probes.errors import ModelError
from runtime.families.deepseek2 import DEEPSEEK2
from runtime.families.design import Family
from runtime.families.gemma3 import GEMMA3
from runtime.families.gemma4 import GEMMA4
from runtime.families.gpt_oss import GPT_OSS
from runtime.families.granite import GRANITE, GRANITE_MOE
from runtime.families.llama import LLAMA
from runtime.families.mistral import MISTRAL, MIXTRAL
from runtime.families.phi3 import PHI3
from runtime.families.qwen2 import QWEN2
from runtime.families.qwen3 import QWEN3, QWEN3_MOE
from runtime.families.qwen35 import QWEN35, QWEN35_MOE
from runtime.families.settings import Settings, quoted

FAMILIES = (
    LLAMA, MISTRAL, MIXTRAL, GRANITE, GRANITE_MOE, PHI3, QWEN2, QWEN3, QWEN3_MOE, QWEN35, QWEN35_MOE,
    GEMMA3, GEMMA4, GPT_OSS, DEEPSEEK2,
)  # fmt: skip


def family_of_gguf(metadata: Settings) -> Family:
    known = {family.architecture: family for family in FAMILIES}
    return _look_up(metadata, metadata.text("general.architecture"), known)


def family_of_config(config: Settings) -> Family:
    model_type = config.text("model_type")
    family = _look_up(config, model_type, {name: family for family in FAMILIES for name in family.classes})
    # A classifier or an embedding model has the model_type of the model it was made from.
    classes = config.items("architectures", str)
    if classes and family.classes[model_type].lower() not in map(str.lower, classes):
        raise ModelError(
            f"{config.label} has architecture {quoted(classes[0])}, "
            f"and offload runs {model_type} only as {family.classes[model_type]}"
        )
    return family


def _look_up(settings: Settings, name: str, known: dict[str, Family]) -> Family:
    if name not in known:
        raise ModelError(
            f"{settings.label} has architecture {quoted(name)}, which offload does not support; "
            f"it knows {', '.join(known)}"
        )
    return known[name]
