"""Held-out perplexity while a transformers `Trainer` trains."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from ppl.api.scorer import Scorer
from ppl.core.options import Options
from ppl.errors import PplError, warn


class PerplexityCallback(TrainerCallback):
    """Logs the perplexity of `texts` as `eval_<name>`: at the start, at the end and at each evaluation.

    It also does so every `steps` steps. Without `steps`, in a run that never evaluates, it does so whenever
    the loss is logged. `options` are those of `Scorer`, and the tokenizer defaults to the Trainer's.
    """

    def __init__(
        self,
        texts: Any,
        tokenizer: Any = None,
        *,
        steps: int | None = None,
        name: str = "perplexity",
        **options: Any,
    ) -> None:
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise PplError(f"steps must be a whole number of at least 1, not {steps!r}.")
        Options.parse(options)
        # An iterator would be empty the second time.
        self._texts = list(texts) if isinstance(texts, Iterator) else texts
        self._tokenizer, self._steps, self._options = tokenizer, steps, options
        self._key = f"eval_{name}"
        self._scoring: tuple[Any, Scorer] | None = None
        self._training = False
        self._first = _OnEvaluate(self.on_evaluate)
        # The step that was scored last in this run of training, and its perplexity.
        self._latest: tuple[int, float] | None = None

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if args.greater_is_better and self._key in (
            args.metric_for_best_model,
            f"eval_{args.metric_for_best_model}",
        ):
            raise PplError(
                "The Trainer would keep the model with the highest perplexity. Set greater_is_better=False."
            )
        self._training, self._latest = True, None
        # Callbacks run in order, and one listed earlier, such as early stopping, needs the metric too.
        handler = _calling_trainer().callback_handler
        handler.callbacks = [self._first, *(each for each in handler.callbacks if each is not self._first)]

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        # Now every reporter has started, and bad input shows before any training is spent.
        if self._latest is None:
            self._log()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follows_log(args, control) or (self._steps and state.global_step % self._steps == 0):
            self._log()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # By on_train_end, reporters have closed and the best checkpoint may have replaced the last.
        if self._follows_log(args, control) or control.should_training_stop:
            self._log()

    def on_evaluate(self, *_: Any, **given: Any) -> None:
        # The Trainer picks its best model from this very dictionary.
        given["metrics"][self._key] = self._log()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training, self._latest = False, None
        handler = _calling_trainer().callback_handler
        handler.callbacks = [each for each in handler.callbacks if each is not self._first]

    def _follows_log(self, args: TrainingArguments, control: TrainerControl) -> bool:
        return self._steps is None and args.eval_strategy == "no" and control.should_log

    def _log(self) -> float:
        """The perplexity of the present weights, scored and logged once a step."""
        trainer = _calling_trainer()
        step = trainer.state.global_step
        if self._latest is not None and self._latest[0] == step:
            return self._latest[1]
        perplexity = self._score(trainer)
        if self._training:
            self._latest = step, perplexity
        # Logging clears this flag, which would cost the Trainer its own line of this step.
        should_log = trainer.control.should_log
        trainer.log({self._key: perplexity})
        trainer.control.should_log = should_log
        return perplexity

    def _score(self, trainer: Trainer) -> float:
        try:
            with _evaluation_weights(trainer):
                return self._scorer(trainer).score(self._texts).perplexity
        except PplError as error:
            if self._latest is None:
                raise
            # These texts were scored before, so the model has changed. That is no reason to end its training.
            warn(f"{self._key} is NaN at this step: {error}")
            return math.nan

    def _scorer(self, trainer: Trainer) -> Scorer:
        if self._scoring is None or self._scoring[0] is not trainer.model:
            _refuse_sharded(trainer)
            tokenizer = trainer.processing_class if self._tokenizer is None else self._tokenizer
            options = {"distributed": dist.is_available() and dist.is_initialized()} | self._options
            self._scoring = trainer.model, Scorer(trainer.model, tokenizer, **options)
        return self._scoring[1]


class _OnEvaluate(TrainerCallback):
    """A callback that passes on only the evaluation event."""

    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def on_evaluate(self, *arguments: Any, **given: Any) -> None:
        self._action(*arguments, **given)


@contextmanager
def _evaluation_weights(trainer: Trainer) -> Iterator[None]:
    """Switch a schedule-free optimizer to its evaluation weights, which differ from those that it trains."""
    optimizer: Any = trainer.optimizer
    is_training = hasattr(optimizer, "eval") and optimizer.param_groups[0].get("train_mode", False)
    if is_training:
        optimizer.eval()
    try:
        yield
    finally:
        if is_training:
            optimizer.train()


def _calling_trainer() -> Trainer:
    """The Trainer on the call stack. A callback is handed none, and only `Trainer.log` reaches the reporters."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise PplError("PerplexityCallback works only inside a Trainer. Elsewhere, use ppl.Scorer.")


def _refuse_sharded(trainer: Trainer) -> None:
    """Refuse FSDP1 and ZeRO-3. The Trainer may not have split its model yet, so the scorer would not see them."""
    version = getattr(getattr(trainer.accelerator.state, "fsdp_plugin", None), "fsdp_version", 2)
    if is_deepspeed_zero3_enabled() or version != 2:
        raise PplError(
            "PerplexityCallback needs FSDP2 or the whole model on each process, and FSDP1 and ZeRO-3 are neither. "
            "Score the saved checkpoints with `ppl score` instead."
        )
