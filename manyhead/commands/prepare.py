"""Downloads and tokenises what a run with these overrides needs, so that its nodes need no internet."""

from manyhead.commands.arguments import Parser
from manyhead.commands.checking import input_problems, refuse_with
from manyhead.commands.job import describe
from manyhead.conf.checks import input_settings_problems
from manyhead.conf.compose import Composer
from manyhead.conf.overrides import quoted
from manyhead.conf.schema import known
from manyhead.launchers.console import say


def main(argv: list[str]) -> int:
    parser = Parser("prepare", __doc__)
    parser.add_overrides()
    arguments = parser.read(argv)
    composition = Composer(arguments.config_dir).compose(quoted(arguments.overrides))
    cfg = composition.cfg
    # Devices and layout are not checked: this often runs on a login node.
    refuse_with(composition, [*input_settings_problems(cfg, composition.command_line), *input_problems(cfg)])

    from manyhead.trainers.models.build import build_model
    from manyhead.trainers.models.pretrained import PretrainedWeights
    from manyhead.trainers.prepare import prepare_model, prepare_samples, weights_fingerprint

    files = prepare_model(cfg)
    # What a worker would refuse is better heard now than after a wait in a queue.
    build_model(cfg)
    if files.weights:
        PretrainedWeights(files.weights, cfg.model.config)
    describe(cfg, prepare_samples(cfg, files.tokenizer))
    weights_fingerprint(cfg, files.weights)
    say(known(cfg.data.cache_dir))
    return 0
