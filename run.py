"""manyhead's command: `python run.py --help`.

Hydra's shell completion serves only scripts that mention @hydra.main, which this line does.
"""

from manyhead.commands.main import main

if __name__ == "__main__":
    raise SystemExit(main())
