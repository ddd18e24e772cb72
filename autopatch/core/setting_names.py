"""The short names by which users refer to settings, such as `dynamo.recompile_limit`."""

from __future__ import annotations

from .log import did_you_mean

# The only modules that AUTOPATCH_CONFIG can name, and so the only ones it can cause to be imported.
CONFIG_MODULES = {
    "dynamo": "torch._dynamo.config",
    "inductor": "torch._inductor.config",
    "inductor_comms": "torch._inductor.config_comms",
    "functorch": "torch._functorch.config",
    "compiler": "torch.compiler.config",
    "export": "torch._export.config",
    "fx": "torch.fx.experimental._config",
    "distributed": "torch.distributed.config",
    "serialization": "torch.utils.serialization.config",
}


def split_setting(name: str) -> tuple[str, str]:
    """Split a name such as `dynamo.recompile_limit` into the config module's full name and the key."""
    for short, module in CONFIG_MODULES.items():
        for prefix in (f"{module}.", f"{short}.config.", f"{short}."):
            if name.startswith(prefix) and name != prefix:
                return module, name.removeprefix(prefix)
    hint = did_you_mean(name.partition(".")[0], CONFIG_MODULES) if "." in name else " An example is dynamo.verbose."
    raise ValueError(f"{name!r} is not MODULE.KEY with MODULE one of {', '.join(CONFIG_MODULES)}.{hint}")


def setting_name(module: str, key: str) -> str:
    short = next((short for short, full in CONFIG_MODULES.items() if full == module), module)
    return f"{short}.{key}"
