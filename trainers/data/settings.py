"""A data setting takes effect or is refused."""

from collections.abc import Iterator

from manyhead.conf.schema import Data


def problems_with_settings(data: Data) -> Iterator[str]:
    """Those that show without opening a file."""
    if not (data.path or data.source):
        yield "There is no data. Set data.path to a file, folder, glob, list or .bin/.idx prefix."
    if data.weights is not None and len(data.weights) != len(data.path):
        yield f"data.weights has {len(data.weights)} numbers for {len(data.path)} entries of data.path. Give one each."
    if data.split is not None and data.split[0] == 0:
        yield "data.split leaves nothing to train on. Its first number is the training share, as in [99,1]."
    if data.split is not None and data.split[1] > 0 and data.eval_path:
        yield "data.split and data.eval_path both choose the evaluation data. Keep one: set data.split=null."


def problems_with_kinds(data: Data, kinds: dict[str, set[str]]) -> Iterator[str]:
    """Those that show once the first row of each entry says what it holds."""
    present = set().union(*kinds.values())
    holds = f"the data holds {' and '.join(sorted(present))}"
    if data.template not in ("auto", "none") and "SFT rows" not in present:
        yield f"data.template lays out SFT rows, but {holds}. Set data.template=auto."
    if data.mask_documents and "text" not in present:
        yield f"data.mask_documents is for text, but {holds}, which never see each other. Set it to false."
    unweighted = [] if data.weights else [data.path]
    for entries in [*unweighted, *([entry] for entry in kinds)]:
        together = set().union(*(kinds[entry] for entry in entries))
        if "text" in together and len(together) > 1:
            yield (
                f"{', '.join(entries)}: text and rows are mixed. "
                "Give each its own entry in data.path, and its share in data.weights."
            )
