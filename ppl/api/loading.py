"""Load a model together with its tokenizer, and reuse a base's weights for its adapters."""

import copy
import gc
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppl.checkpoints.locating import Checkpoint, Origin, is_name
from ppl.core.options import Options
from ppl.errors import PplError, option, warn
from ppl.model import live
from ppl.model.adapters import SavedAdapter
from ppl.model.engine import Engine
from ppl.model.loading import check_live_model, describe_files, engine_of, is_streamed, load_model
from ppl.model.overrides import without_hub_kernels
from ppl.model.placement import free_cached_memory
from ppl.scoring.run import LoadedModel
from ppl.tokenizing.loading import ModelTokenizer, load_chat_template, load_tokenizer
from ppl.tokenizing.matching import fits_model
from ppl.tokenizing.tokenizer import TextTokenizer


def load(
    model: Any,
    tokenizer: Any,
    options: Options,
    without_adapter: bool = False,
    load_weights: Callable[[Checkpoint, Options], nn.Module] = load_model,
    as_loaded: bool = False,
    label: str | None = None,
) -> LoadedModel:
    """Load a model's engine and its tokenizer, which defaults to the model's own.

    Each is a name or a live object, and `model` may be an engine. `label` replaces its name in results.
    `as_loaded` is for the drop-ins, whose models must compute what transformers does, even where that is wrong.
    """
    # A tokenizer that is given is checked first, since the model may take minutes to load.
    given = None if tokenizer is None else resolve_tokenizer(tokenizer, options)
    chat_template = load_chat_template(options.chat_template)
    if isinstance(model, Engine):
        chosen = ModelTokenizer(None) if given is None else ModelTokenizer.of(given)
        return LoadedModel(model, replace(chosen, chat_template=chat_template))
    files = None
    if is_name(model):
        name = str(model)
        checkpoint = checkpoint_of(name, options)
        with without_hub_kernels(options.trust_remote_code):
            module = load_weights(checkpoint, options)
        files = describe_files(module, checkpoint, without_adapter)
    else:
        module = live.unwrap(model)
        name = getattr(module, "name_or_path", "")
        checkpoint = checkpoint_of(name, options)
        check_live_model(module, options)
    # Some layers fetch their kernel in their first pass. A live model's owner has chosen its layers.
    with without_hub_kernels(options.trust_remote_code or not is_name(model)):
        engine = engine_of(
            module,
            label or name or type(module).__name__,
            options.backend,
            files=files,
            without_adapter=without_adapter,
            as_loaded=as_loaded,
        )
    bos, eos = (live.special_id(module, token) for token in ("bos_token_id", "eos_token_id"))
    source = checkpoint if is_name(model) else Origin(checkpoint, getattr(module, "config", None))
    own = ModelTokenizer(source if name else None, bos, eos if bos is None else bos)
    # A live model's own tokenizer is loaded only for text.
    saved = own.for_text_if_any if is_name(model) else None
    if given is not None and not fits_model(given, saved, engine.info.input_vocabulary):
        warn(
            f"The tokenizer has another vocabulary than {engine.info.name}, so its ids may mean other tokens to the "
            f"model. Check {option('tokenizer')}."
        )
    # A tokenizer knows the special tokens better than a config does.
    chosen = ModelTokenizer.of(known) if (known := given or saved) else own
    return LoadedModel(engine, replace(chosen, chat_template=chat_template))


def checkpoint_of(name: Any, options: Options) -> Checkpoint:
    base = options.base_model
    if is_name(base):
        base = Checkpoint(str(base), None, options.trust_remote_code)
    elif not isinstance(base, Checkpoint | None):
        raise PplError(f"{option('base_model')} must be a name or a folder, not {type(base).__name__}.")
    return Checkpoint(str(name), options.revision, options.trust_remote_code, base)


def resolve_tokenizer(tokenizer: Any, options: Options) -> TextTokenizer:
    if type(tokenizer).__name__ == "MistralCommonBackend":
        # It gives no offsets and cannot read a spelled special token, so its file is loaded in the usual way.
        tokenizer = Path(tokenizer._tokenizer_path).parent
    if is_name(tokenizer):
        return load_tokenizer(Checkpoint(str(tokenizer), None, options.trust_remote_code))
    return TextTokenizer.of(tokenizer)


class KeptWeights:
    """Loads models in turn with the same options, and keeps the last one's weights for its adapters."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Path, str | None], nn.Module] = {}
        self._in_use: list[weakref.ref[torch.Tensor]] = []

    def load(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        model = self._shared_or_new(checkpoint, options)
        self._in_use += map(weakref.ref, model.parameters())
        return model

    def _shared_or_new(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        if (base := checkpoint.adapter_base()) is None:
            return self._whole(checkpoint, options)
        with checkpoint.explaining_errors("adapter"):
            adapter = SavedAdapter.read(checkpoint)
            is_plain = not (adapter.changes_its_base or adapter.is_multimodal)
            can_share = is_plain and options.device_map is None and base.exists()
            # A twin of a spread model would copy its offloaded weights, and a streamed layer loads into no twin.
            if can_share and not is_streamed(self._whole(base, options)):
                return adapter.on(_twin(self._whole(base, options)))
        self.release()
        return load_model(checkpoint, options)

    def release(self) -> None:
        self._kept.clear()
        # Hooks that refer back to their model keep it alive. Collecting is slow, so it is done only then.
        if any(weight() is not None for weight in self._in_use):
            gc.collect()
        self._in_use.clear()
        free_cached_memory()

    def _whole(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        place = Path(checkpoint.name).resolve(), checkpoint.revision
        if place not in self._kept:
            self.release()
            self._kept[place] = load_model(checkpoint, options)
        return self._kept[place]


def _twin(model: nn.Module) -> nn.Module:
    """New layers around the same tensors. PEFT replaces the layers of the model that it is given."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
