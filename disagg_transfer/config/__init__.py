"""The pipeline's TOML file: what it may hold, and how it is read."""

from disagg_transfer.config.loader import load_config, parse_config
from disagg_transfer.config.schema import Config, ControllerConfig, PerturbationConfig, RoleConfig

__all__ = ["Config", "ControllerConfig", "PerturbationConfig", "RoleConfig", "load_config", "parse_config"]
