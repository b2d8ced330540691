"""The features that some kinds of layer do without."""

from framework.architecture import Architecture
from framework.config.schema import Config
from framework.errors import ConfigError


def check_layer_limits(config: Config, model: Architecture) -> None:
    asked = {
        "fp8_cache": (config.cache.dtype == "fp8", "cache.dtype=fp8", "cache.dtype=auto"),
        "deterministic": (config.deterministic, "deterministic=true", "deterministic=false"),
        "lora": (config.lora.target, f"lora={config.lora.name}", "lora=none"),
    }
    for branch in (block.branch for block in model.blocks):
        for used, key, instead in (asked[feature] for feature in sorted(branch.lacks)):
            if used:
                raise ConfigError(
                    f"{key} is not implemented for this model's {type(branch).__name__}; "
                    f"use {instead}"
                )
        if (size := config.cache.page_size) and size < (least := branch.least_page_size):
            raise ConfigError(
                f"cache.page_size={size} is less than an entry of {branch.name}; "
                f"use {least} or more"
            )
