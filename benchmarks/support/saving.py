"""A pytest plugin that says what goes into pytest-benchmark's JSON, and saves it after each case."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.stats import Metadata

from benchmarks.support.machine import Machine
from benchmarks.support.rows import UNTIMED, merge_json


class Saving:
    """Its hooks also shape what --benchmark-json and --benchmark-autosave write."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        """The default names the host. With a date, every comparison would warn of another machine."""
        return {name: value for name, value in asdict(self.machine).items() if name != "date"}

    def pytest_benchmark_update_commit_info(self, commit_info: dict[str, Any]) -> None:
        """The rest names the checkout's folder and branch."""
        for name in commit_info.keys() - {"id", "dirty"}:
            del commit_info[name]

    def pytest_benchmark_update_json(self, benchmarks: list[Metadata], output_json: dict[str, Any]) -> None:
        untimed = (each for each in benchmarks if each.has_error and each.extra_info)
        output_json[UNTIMED] = [{"extra_info": each.extra_info} for each in untimed]
        for each in output_json["benchmarks"]:
            # The options are those of its own timing loop, which gave no sample.
            del each["options"]
            each["params"] = {name: str(value) for name, value in (each["params"] or {}).items()}

    def save_case(self, config: pytest.Config, benchmarks: list[Metadata], folder: Path) -> None:
        """pytest-benchmark saves only when a session ends, which a killed one never does."""
        hook = config.hook
        commit_info = hook.pytest_benchmark_generate_commit_info(config=config)
        hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit_info)
        output_json = hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=benchmarks,
            include_data=config.option.benchmark_save_data,
            machine_info=hook.pytest_benchmark_generate_machine_info(config=config),
            commit_info=commit_info,
        )
        hook.pytest_benchmark_update_json(config=config, benchmarks=benchmarks, output_json=output_json)
        merge_json(folder, output_json)
