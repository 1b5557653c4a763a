"""A person's own YAML: the site file, and the options under --config-dir."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from manyhead.conf.errors import Refusal
from manyhead.conf.layers import GROUPS, Layer
from manyhead.conf.text import read_text

BUILT_IN = Path(__file__).parent
SITE_FILES = (BUILT_IN / "site.yaml", Path("~/.config/manyhead/site.yaml").expanduser())


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = OmegaConf.to_container(OmegaConf.create(read_text(path)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(f"{path}, line {line}: {error.problem}. Mend the YAML there.") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise Refusal(f"{path} is not a YAML file of settings: {str(error).partition(chr(10))[0]}") from error
    if not isinstance(settings, dict):
        raise Refusal(f"{path} holds a list. Write its settings as `key: value` lines.")
    return {str(key): value for key, value in settings.items()}


@dataclass
class Site:
    """What a person sets once. Under `recipes:` are the settings, such as paths, of single recipes."""

    path: Path | None = None
    common: Layer = field(default_factory=Layer)
    recipes: dict[str, Layer] = field(default_factory=dict)

    @classmethod
    def find(cls) -> "Site":
        """MANYHEAD_SITE names the file, or turns it off by being empty."""
        named = os.environ.get("MANYHEAD_SITE")
        path = next(filter(Path.is_file, SITE_FILES), None) if named is None else Path(named) if named else None
        if path is None:
            return cls()
        settings = read_yaml(path)
        recipes = settings.pop("recipes", None) or {}
        if not isinstance(recipes, dict) or not all(isinstance(entry, dict | None) for entry in recipes.values()):
            raise Refusal(f"{path}: `recipes` maps each recipe's name to its settings.")
        return cls(path, Layer.of(settings), {name: Layer.of(entry or {}) for name, entry in recipes.items()})


def stage(config_dir: Path, staging: Path) -> None:
    """Copy a person's options as Hydra can read them: in UTF-8, named .yaml, with the package line of their group."""
    if not config_dir.is_dir():
        raise Refusal(f"--config-dir {config_dir} is no folder.")
    for group, section in GROUPS.items():
        for file in sorted((config_dir / group).rglob("*.y*ml")):
            name = file.relative_to(config_dir).with_suffix(".yaml")
            if file.name.startswith("."):
                continue
            text = read_text(file)
            if (BUILT_IN / name).exists() and read_text(BUILT_IN / name) != text:
                raise Refusal(f"{file} has the name of a built-in {group}, so it would be ignored. Rename it.")
            read_yaml(file)
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            header = "" if text.lstrip().startswith("# @package") else f"# @package {section or '_global_'}\n"
            (staging / name).write_text(header + text, encoding="utf-8")
