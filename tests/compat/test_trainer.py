import math

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from ppl import PplError, PplWarning
from ppl.compat.trainer import PerplexityCallback
from tests import tiny
from tests.compat.training import TEXTS, Reporter, logged, plain_perplexity, trained, trainer

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
KEEPING_BEST = EVALUATING | {
    "save_strategy": "steps",
    "save_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "perplexity",
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        EVALUATING,
        {"bf16": True},
        {"gradient_checkpointing": True, "gradient_accumulation_steps": 2},
        {"neftune_noise_alpha": 5},
    ],
    ids=str,
)
def test_training_is_the_same_as_without_the_callback(tmp_path, settings):
    plain, watched = (
        trained(tmp_path, callbacks, **settings) for callbacks in ([], [PerplexityCallback(TEXTS)])
    )
    losses = logged(plain.state.log_history, "loss")
    assert len(losses) == 5
    assert logged(watched.state.log_history, "loss") == losses
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    expected = pytest.approx(plain_perplexity(plain.model), rel=2e-2 if "bf16" in settings else 1e-4)
    assert logged(watched.state.log_history)[-1] == (5, expected)


def test_figures_reach_the_history_and_the_reporters(tmp_path):
    reporter, callback = Reporter(), PerplexityCallback(iter(TEXTS), window=16, stride=4, steps=9)
    run = trained(tmp_path, [reporter, callback])
    first, last = (
        pytest.approx(plain_perplexity(model, 16, 4), rel=1e-4) for model in (tiny.model(), run.model)
    )
    assert logged(reporter.logs) == logged(run.state.log_history) == [(0, first), (5, last)]


@pytest.mark.parametrize(
    ("steps", "settings", "expected"),
    [
        (None, {"logging_steps": 2}, [0, 2, 4, 5]),
        (None, {"logging_strategy": "epoch", "max_steps": 10}, [0, 8, 10]),
        (None, EVALUATING | {"eval_on_start": True}, [0, 2, 4, 5]),
        (None, {"eval_strategy": "epoch", "max_steps": 10}, [0, 8, 10]),
        (3, {}, [0, 3, 5]),
        (3, EVALUATING, [0, 2, 3, 4, 5]),
    ],
)
def test_each_due_step_is_logged_once(tmp_path, steps, settings, expected):
    run = trained(tmp_path, [PerplexityCallback(TEXTS, steps=steps)], **settings)
    assert [step for step, _ in logged(run.state.log_history)] == expected


@pytest.mark.parametrize("order", [1, -1])
def test_the_figure_can_choose_the_best_model_and_stop_training(tmp_path, order):
    callbacks = [PerplexityCallback(TEXTS), EarlyStoppingCallback(1, early_stopping_threshold=1e9)][::order]
    # Learning one token alone makes the held-out text ever less likely.
    run = trainer(
        tmp_path, callbacks, greater_is_better=False, max_steps=20, learning_rate=0.3, **KEEPING_BEST
    )
    run.train_dataset = [{"input_ids": [7] * 8, "labels": [7] * 8}] * 16
    run.train()
    figures = dict(logged(run.state.log_history))
    assert run.state.global_step == 4
    assert run.state.best_metric == figures[2] < figures[4] / 1.01
    # The step is still 4, but the weights are those of step 2.
    assert run.evaluate()["eval_perplexity"] == pytest.approx(figures[2])


def test_keeping_the_highest_perplexity_is_refused(tmp_path):
    with pytest.raises(PplError, match="greater_is_better=False"):
        trained(tmp_path, [PerplexityCallback(TEXTS)], **KEEPING_BEST)


def test_a_callback_follows_the_model_of_its_trainer(tmp_path):
    callback = PerplexityCallback(TEXTS, name="prose")
    for model in (tiny.model(1), tiny.model(2)):
        figure = trainer(tmp_path, [callback], model).evaluate()["eval_prose"]
        assert figure == pytest.approx(plain_perplexity(model), rel=1e-4)


def test_bad_input_shows_before_the_first_step(tmp_path):
    run = trainer(tmp_path, [PerplexityCallback([""])])
    with pytest.raises(PplError, match="nothing to score"):
        run.train()
    assert run.state.global_step == 0
    for options in ({"steps": 0}, {"widow": 8}):
        with pytest.raises(PplError, match=next(iter(options))):
            PerplexityCallback(TEXTS, **options)


def test_a_model_that_gives_nan_trains_on(tmp_path):
    class Spoiler(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            # Training rows are too short to reach this position.
            model.transformer.wpe.weight.data[20] = math.nan

    with pytest.warns(PplWarning, match="gave NaN"):
        run = trained(tmp_path, [Spoiler(), PerplexityCallback(TEXTS, steps=3)])
    assert [(step, math.isnan(figure)) for step, figure in logged(run.state.log_history)] == [
        (0, False),
        (3, True),
        (5, True),
    ]


def test_a_sharded_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ppl.compat.trainer.is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(PplError, match="whole model on each process"):
        trained(tmp_path, [PerplexityCallback(TEXTS)])


def test_a_schedule_free_optimizer_is_scored_on_its_evaluation_weights(tmp_path):
    settings = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
    run = trained(tmp_path, [PerplexityCallback(TEXTS, steps=1)], **settings)
    without = trained(tmp_path, [], **settings)
    losses, expected = (dict(logged(each.state.log_history, "loss")) for each in (run, without))
    assert losses == pytest.approx(expected, rel=1e-4)
    while_training = plain_perplexity(without.model)
    without.optimizer.eval()
    assert logged(run.state.log_history)[-1][1] == pytest.approx(plain_perplexity(without.model), rel=1e-4)
    assert logged(run.state.log_history)[-1][1] != pytest.approx(while_training, rel=1e-3)
