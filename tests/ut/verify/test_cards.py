"""Jobs on one machine get cards of their own."""

import threading

import pytest

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.ranks.cards import Reservation

NAME = "ASCEND_RT_VISIBLE_DEVICES"


def test_jobs_take_different_cards_and_one_waits_until_enough_are_free(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HP_VERIFY_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv(NAME, "3,4,5,6")
    first, second, given = Reservation(), Reservation(), []
    assert first.variables("npu", 2) == {NAME: "3,4"} and second.variables("npu", 2) == {NAME: "5,6"}
    assert first.variables("npu", 1) == {NAME: "3"} and first.variables("cpu", 8) == {}
    waiting = threading.Thread(target=lambda: given.append(second.variables("npu", 3)))
    waiting.start()
    while "waiting for 3 free cards" not in capsys.readouterr().err:
        assert waiting.is_alive()
        waiting.join(0.01)
    first.release()
    waiting.join()
    second.release()
    assert len(given[0][NAME].split(",")) == 3


def test_a_job_says_once_that_it_waits_and_does_not_wait_for_ever(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HP_VERIFY_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv(NAME, "3")
    monkeypatch.setattr("hyper_parallel.verify.ranks.cards._MAX_WAIT_SECONDS", 0.15)
    holder = Reservation()
    holder.variables("npu", 1)
    with pytest.raises(UsageError, match="other hp-verify jobs have held the cards"):
        Reservation().variables("npu", 1)
    holder.release()
    assert capsys.readouterr().err.count("waiting for 1 free cards") == 1
