import logging

import pytest

from manyhead.conf.compose import Composer
from manyhead.conf.overrides import quoted
from manyhead.launchers.environment import environment, in_force, report_conflicts


@pytest.mark.parametrize(
    ("inherited", "site", "overrides", "expected"),
    [
        (None, "network: roce_bond", [], "INFO"),
        ("VERSION", "network: roce_bond", [], "VERSION"),
        ("VERSION", "env: {NCCL_DEBUG: TRACE}", [], "TRACE"),
        ("VERSION", "env: {NCCL_DEBUG: TRACE}", ["network=roce_bond"], "INFO"),
        ("VERSION", "env: {NCCL_DEBUG: TRACE}", ["env.NCCL_DEBUG=ABORT", "network=roce_bond"], "ABORT"),
        ("VERSION", "", ["env.NCCL_DEBUG=null"], None),
    ],
)
def test_precedence(tmp_path, monkeypatch, inherited, site, overrides, expected):
    (tmp_path / "site.yaml").write_text(site)
    monkeypatch.setenv("MANYHEAD_SITE", str(tmp_path / "site.yaml"))
    monkeypatch.setenv("NCCL_DEBUG", inherited) if inherited else monkeypatch.delenv("NCCL_DEBUG", raising=False)
    cfg = Composer().compose(quoted(["hardware=a100_ib", *overrides])).cfg
    assert environment(cfg).get("NCCL_DEBUG") == expected
    assert in_force(cfg, environment(cfg)).get("NCCL_DEBUG") == expected


def test_conflicts_are_printed_and_secrets_are_not_recorded(monkeypatch, caplog):
    monkeypatch.setenv("NCCL_DEBUG", "TRACE")
    monkeypatch.setenv("TORCH_HUB_TOKEN", "dummy-dummy")
    cfg = Composer().compose(["hardware=a100_ib"]).cfg
    with caplog.at_level(logging.WARNING):
        report_conflicts(cfg)
    assert "NCCL_DEBUG=TRACE from the inherited environment replaces WARN from the hardware preset" in caplog.text
    assert "TORCH_HUB_TOKEN" in environment(cfg).keys() - in_force(cfg, environment(cfg)).keys()


@pytest.mark.parametrize("hardware", Composer().options("hardware"))
def test_no_default_names_an_adapter_or_an_interface(hardware):
    cfg = Composer().compose([f"hardware={hardware}"]).cfg
    assert [name for name in cfg.hardware.env | cfg.network.env if name.endswith(("IFNAME", "HCA", "GID_INDEX"))] == []
