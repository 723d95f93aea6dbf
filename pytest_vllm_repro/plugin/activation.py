"""Registers the hooks that only a run with engine tests needs."""

import pytest

from pytest_vllm_repro.plugin.collection import Collection
from pytest_vllm_repro.plugin.options import setting
from pytest_vllm_repro.plugin.prefetch import PrefetchBuilds
from pytest_vllm_repro.plugin.preflight import Preflight
from pytest_vllm_repro.plugin.report.reporter import Reporter
from pytest_vllm_repro.plugin.runner import Runner
from pytest_vllm_repro.plugin.settings import read_settings
from pytest_vllm_repro.trial.settings import Settings

_SETTINGS = pytest.StashKey[Settings]()
COLLECTION = pytest.StashKey[Collection]()


def activate(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        settings = config.stash[_SETTINGS] = read_settings(config)
        collection = config.stash[COLLECTION] = Collection(config, settings)
        config.pluginmanager.register(collection, "vllm-collection")
        if setting(config, "vllm_preflight"):
            config.pluginmanager.register(Preflight(config, settings), "vllm-preflight")
        else:
            config.pluginmanager.register(Runner(config, settings, collection.bugs), "vllm-runner")
        if len(settings.specs) > 1 and getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0":
            config.pluginmanager.register(PrefetchBuilds(warm=settings.warm), "vllm-install-ahead")
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Reporter(config, settings), "vllm-reporter")
    return config.stash[_SETTINGS]
