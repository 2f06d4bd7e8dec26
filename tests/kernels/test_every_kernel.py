"""No kernel goes untested: cases.py asks the plans what they can choose, and sweep.py runs it against oracles.py."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.knn import plan as knn_plan
from warpbook.runtime.devices import Card

HERE = Path(__file__).parent


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module("cases")


def test_every_kernel_that_a_plan_can_choose_gives_the_right_answer(gpu_path):
    done = subprocess.run([sys.executable, HERE / "sweep.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_cases_follow_a_change_of_plan(cases, card, monkeypatch):
    def listed():
        return {name for case in cases.knn(card) for name in case.launches}

    plan_scan, before = knn_plan.plan_scan, listed()
    monkeypatch.setattr(
        knn_plan,
        "plan_scan",
        lambda card, many, tiles: knn_plan.Scan(3, 1) if tiles == 77 else plan_scan(card, many, tiles),
    )
    assert "scan<Nominator, __half, 3, 1>" in listed() - before


def test_the_oracles_accept_the_cpus_answers(cases, monkeypatch):
    monkeypatch.setenv("WARPBOOK_DEVICE", "cpu")
    card = Card(0, "NVIDIA H100", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)
    listed = sorted(cases.all_cases(card), key=lambda case: -cases.size_of(case.arguments.values()))
    for check, arguments in {case.check: case.arguments for case in listed}.items():  # the smallest of each kind
        check(np, **arguments)


def test_the_oracle_refuses_a_second_best_neighbour(cases):
    queries, rows = cases.oracles.normal(np, 5, 8, seed=1), cases.oracles.normal(np, 300, 8)
    distances, ids = wb.knn(queries, rows, 4, device="cpu")
    cases.oracles.assert_nearest(np, (distances[:, :3], ids[:, :3]), queries, rows)
    with pytest.raises(AssertionError):
        cases.oracles.assert_nearest(np, (distances[:, [0, 1, 3]], ids[:, [0, 1, 3]]), queries, rows)
