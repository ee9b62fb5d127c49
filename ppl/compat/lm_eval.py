"""The model `fused` for lm-eval. Importing this module registers it."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ppl.api.loading import load
from ppl.compat import importing
from ppl.compat.requests import Request, answer_requests, check_context
from ppl.core.options import Options, dtype_name
from ppl.core.protocols import LM_EVAL, SLIDING, Rules
from ppl.errors import PplError, warn
from ppl.inputs.documents import utf8
from ppl.model.batches import default_batch_tokens
from ppl.model.engine import Engine
from ppl.model.overrides import KERNEL_SETTINGS, needs_download, without_hub_kernels
from ppl.results.documents import CompletionScore
from ppl.scoring.batching import BatchBudget
from ppl.scoring.run import LoadedModel, Run
from ppl.tokenizing.loading import ModelTokenizer
from ppl.tokenizing.tokenizer import TextTokenizer

with importing("lm_eval", "lm-eval"):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import model_registry
    from lm_eval.models.huggingface import HFLM, eval_logger
    from tqdm import tqdm

NAME = "fused"
Ids = list[int]
# A request's context and continuation as text, if it has them, and as token ids.
Pair = tuple[tuple[str, str] | None, Ids, Ids]


class FusedLM(HFLM):
    """lm-eval's `hf` model with our scoring. `hf` still does the loading, tokenizing, templates and generation."""

    def __init__(self, pretrained: Any, *arguments: Any, share_prefixes: bool = True, **options: Any) -> None:
        _refuse_unsupported(options)
        self.share_prefixes = share_prefixes
        with without_hub_kernels(not isinstance(pretrained, str) or _asks_for_kernels(options)):
            super().__init__(pretrained, *arguments, **options)
            self._checked = self.model, load(self.model, None, Options(), as_loaded=True).engine

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        for request in requests:
            if not any(request.args):
                raise PplError(
                    f"A request of the task {request.task_name} has neither context nor continuation. "
                    "Check the task's doc_to_text and doc_to_choice."
                )
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        if self._has_own_model_call:
            return super().loglikelihood_rolling(requests, disable_tqdm)
        logprobs = [0.0] * len(requests)

        def answer(index: int, score: CompletionScore) -> None:
            logprobs[index] = score.logprob
            self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, score.logprob)

        rules = Rules(LM_EVAL, self.max_length, self.max_length, "document")
        self._answer(
            [Request(self.tok_encode(*request.args)) for request in requests], rules, answer, disable_tqdm
        )
        return logprobs

    def _loglikelihood_tokens(
        self, requests: Sequence[Pair], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if self._has_own_model_call:
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        results = [(0.0, True)] * len(requests)

        def answer(index: int, score: CompletionScore) -> None:
            results[index] = score.logprob, score.is_greedy
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, results[index])

        # The last token is predicted and never read. Where the continuation fits, this is lm-eval's truncation.
        window = self.max_length + 1
        rules = Rules(SLIDING, window, window // 2, "never")
        self._answer([self._continuation(*request) for request in requests], rules, answer, disable_tqdm)
        return results

    def get_model_info(self) -> dict[str, Any]:
        if self._has_own_model_call:
            return super().get_model_info() | {"fused_path": "hf", "fused_backend": None}
        engine = self._engine()
        return super().get_model_info() | {"fused_path": engine.head.name, "fused_backend": engine.backend}

    @property
    def _has_own_model_call(self) -> bool:
        """Whether a subclass makes the logits in its own way. The code of `hf` then scores those logits."""
        return getattr(self._model_call, "__func__", None) is not HFLM._model_call

    def _create_model(self, *arguments: Any, **options: Any) -> None:
        # gptqmodel and auto-gptq load by themselves, and know no such keyword.
        if not (options.get("autogptq") or options.get("gptqmodel")):
            options.setdefault("use_kernels", False)
        super()._create_model(*arguments, **options)

    def _get_backend(self, *arguments: Any, **options: Any) -> None:
        # This runs before the weights are loaded.
        super()._get_backend(*arguments, **options)
        if self.backend != "causal":
            raise PplError(f"{NAME} scores decoder-only models, and this is a seq2seq one. Use --model hf.")

    def _continuation(self, texts: tuple[str, str] | None, context: Ids, continuation: Ids) -> Request:
        if not continuation and texts is not None and texts[1]:
            context, continuation = self._own_split(*texts)
        if not continuation:
            warn(
                "A request has an empty continuation. Its log-probability is 0, which beats any other choice."
            )
        # lm-eval moves a context's trailing white space to the continuation, which can leave no context.
        context = context or [self._prefix()]
        if (surplus := len(context) + len(continuation) - self.max_length - 1) > 0:
            eval_logger.warning(
                f"A context and its continuation ({len(context)} and {len(continuation)} tokens) exceed the model's "
                f"maximum length ({self.max_length}). Truncating {surplus} tokens from the left."
            )
        return Request(context + continuation, len(context))

    def _own_split(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """Split the ids at the join. A token that straddles it belongs to the continuation."""
        text = utf8(context + continuation)
        (encoded,) = self._tokenizer.encode([text], parse_special=True)
        ids, cut = encoded.ids.tolist(), self._tokenizer.tokens_before(text, encoded, len(utf8(context)))
        # Keep whatever lm-eval puts in front, such as a BOS.
        whole = self.tok_encode(context + continuation)
        added = next((at for at in range(len(whole)) if whole[at : at + len(ids)] == ids), 0)
        return whole[:added] + ids[:cut], ids[cut:]

    def _prefix(self) -> int:
        if self.prefix_token_id is None:
            raise PplError("The tokenizer has neither a BOS nor an EOS token. Set prefix_token_id.")
        return self.prefix_token_id

    def _answer(
        self,
        requests: list[Request],
        rules: Rules,
        answer: Callable[[int, CompletionScore], object],
        quiet: bool,
    ) -> None:
        if not requests:
            return
        engine, is_rolling = self._engine(), rules.protocol is LM_EVAL
        longest_input = min(max(len(request.ids) - (not is_rolling) for request in requests), self.max_length)
        # With no BOS named, ids that begin with one are scored as they are, as lm-eval does.
        loaded = LoadedModel(engine, ModelTokenizer(None, prefix=self._prefix() if is_rolling else None))
        budget = BatchBudget(self._batch_tokens(engine, longest_input))
        shares = self.share_prefixes and self.logits_cache
        run = Run([loaded], rules, budget, shares_prefixes=shares)
        check_context(run, longest_input)
        label = f"Running loglikelihood{'_rolling' * is_rolling} requests"
        with tqdm(desc=label, total=len(requests), disable=quiet or self.rank != 0) as bar:
            answer_requests(
                requests,
                run,
                lambda index, score: (answer(index, score), bar.update()),
                with_greedy=not is_rolling,
            )

    def _batch_tokens(self, engine: Engine, longest_input: int) -> int:
        """As many tokens as the largest batch of `hf` holds. Shorter inputs then go more to a batch."""
        if self.batch_size != "auto":
            return self.batch_size * longest_input
        default = default_batch_tokens(engine.device)
        return min(default, (self.max_batch_size or default) * longest_input)

    def _engine(self) -> Engine:
        # Quantizers and training loops swap the model under a live HFLM.
        if self._checked[0] is not self.model:
            self._checked = self.model, load(self.model, None, Options(), as_loaded=True).engine
        return self._checked[1]

    @cached_property
    def _tokenizer(self) -> TextTokenizer:
        return TextTokenizer.of(self.tokenizer)


def _asks_for_kernels(options: dict[str, Any]) -> bool:
    is_named = any(needs_download(name, options.get(name)) for name in KERNEL_SETTINGS)
    return is_named or bool(options.get("trust_remote_code") or options.get("use_kernels"))


def _refuse_unsupported(options: dict[str, Any]) -> None:
    """Refuse the options that cannot apply. Ignoring one would label a score with a setting that it lacks."""
    reasons = {
        "mixed_precision_dtype": "runs a model in its own dtype. Set dtype instead",
        "softmax_dtype": "always takes the softmax in float32. Leave it out",
        "tp_plan": "needs the whole head on one device. Use parallelize=True instead",
    }
    for name, reason in reasons.items():
        value = options.get(name)
        if value is not None and (name, dtype_name(value)) != ("softmax_dtype", "float32"):
            raise PplError(f"{name}={value} cannot apply: {NAME} {reason}, or use --model hf.")


def main(arguments: list[str]) -> None:
    """lm-eval's own command line, which reads nothing but `sys.argv`."""
    original, sys.argv = sys.argv, ["lm-eval", *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = original


model_registry.register(NAME)(FusedLM)
