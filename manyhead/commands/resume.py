"""Continues a run or a sweep in place, from the last whole checkpoints, with the code that it started with."""

from manyhead.commands import folders
from manyhead.commands.arguments import Parser
from manyhead.commands.continuing import amended, continue_run, has_finished
from manyhead.commands.launching import together
from manyhead.commands.sweep import resume_sweep
from manyhead.conf.compose import Composer
from manyhead.conf.errors import Refusal
from manyhead.launchers.console import say
from manyhead.launchers.fleet import Fleet
from manyhead.records.finding import is_sweep
from manyhead.records.run_folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("folder", type=folders.find, metavar="DIR", help=folders.HELP)
    parser.add_argument("--step", type=int, metavar="N", help="go back to this checkpoint; later ones are set aside")
    parser.add_overrides()
    arguments = parser.read(argv)
    composer = Composer(arguments.config_dir)
    if is_sweep(arguments.folder):
        if arguments.step is not None:
            raise Refusal("--step belongs to one run. Name one of the sweep's versions.")
        return resume_sweep(arguments.folder, composer, arguments.overrides)
    run = RunFolder.open(arguments.folder)
    if message := has_finished(run, arguments.overrides, arguments.step):
        say(f"{message}\n{run.path}")
        return 0

    def lead(fleet: Fleet) -> int:
        outcome = continue_run(run, composer, arguments.overrides, fleet, arguments.step)
        say(str(run.path))
        return outcome.exit_code

    return together(amended(run, composer, arguments.overrides).cfg, lead)
