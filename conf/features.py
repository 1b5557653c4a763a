"""The `features` section: frozen encoders, run over a dataset once."""

from dataclasses import dataclass

from manyhead.conf.fields import Section


@dataclass
class Features(Section):
    out: str | None = None
