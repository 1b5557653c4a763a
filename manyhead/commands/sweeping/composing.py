"""A sweep composes many jobs, some of them days after its start, and all from the same YAML."""

import os
from copy import deepcopy
from functools import cache
from typing import Any

from manyhead.conf.compose import Composer
from manyhead.records.sweep_folder import SweepFolder


def remember_yaml(composer: Composer) -> None:
    """Reading it takes most of a composition's time, and jobs that differ only in values read the same."""
    loader: Any = composer.loader
    plain, recipe_files = loader.plain, cache(loader.recipe_files)
    remembered = cache(lambda name, overrides: plain(name, list(overrides)))
    loader.plain = lambda name, overrides: deepcopy(remembered(name, tuple(overrides)))
    loader.recipe_files = lambda recipe: deepcopy(recipe_files(recipe))
    loader.get_group_options = cache(loader.get_group_options)


def read_yaml_from_copy(composer: Composer, sweep: SweepFolder) -> None:
    """The built-in YAML as it was at the start. The composer holds the user's own already."""
    path = composer.loader.get_search_path()
    path.prepend("sweep", f"file://{sweep.code / 'manyhead' / 'conf'}")
    composer.loader.repository.initialize_sources(path)


def first_composer(sweep: SweepFolder) -> Composer:
    """As it was when the sweep started."""
    inputs = sweep.frozen(sweep.jobs[0]).inputs
    named, site = os.environ.get("MANYHEAD_SITE"), inputs / "site.yaml"
    os.environ["MANYHEAD_SITE"] = str(site) if site.exists() else ""
    try:
        composer = Composer(inputs / "conf" if (inputs / "conf").is_dir() else None)
    finally:
        del os.environ["MANYHEAD_SITE"]
        os.environ.update({} if named is None else {"MANYHEAD_SITE": named})
    read_yaml_from_copy(composer, sweep)
    remember_yaml(composer)
    return composer
